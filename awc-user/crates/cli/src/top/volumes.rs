//! The ladder of the selected volume, and the table of all volumes.

use awc_protocol::{level::Level, status::Volume};
use awc_text::{Bytes, Seconds};
use ratatui::{
    Frame,
    layout::{
        Constraint::{Fill, Length},
        Layout, Rect,
    },
    style::Stylize,
    text::{Line, Span},
    widgets::{Paragraph, Row, Table},
};

use super::{
    bars,
    state::State,
    view::{self, WIDE, colour_of, right, visible},
};
use crate::{
    blame,
    layout::shorten,
    phrases::{self, or_unknown},
};

/// The six full names do not fit side by side in 80 columns.
const SHORT_NAMES: [&str; 6] = [
    "NORMAL",
    "EVICTION",
    "NO PREFETCH",
    "NO MOUNTS",
    "AT RISK",
    "EMERGENCY",
];

pub(super) fn draw_ladder(frame: &mut Frame, area: Rect, state: &State) {
    let Some((_, volume)) = state.volume() else {
        let text = "No volume is watched. `awc status` may say why.";
        return view::note(frame, area, text);
    };
    let path = shorten(&volume.path, usize::from(area.width / 2));
    let area = view::pane(frame, area, &format!("Ladder of {path}"));
    let roomy = area.height > 4;
    let [steps, outlook] = Layout::vertical([Length(1 + u16::from(roomy)), Fill(1)]).areas(area);
    let names = if area.width < WIDE {
        SHORT_NAMES
    } else {
        Level::ALL.map(Level::label)
    };
    let widths = names.map(|name| Fill(u16::try_from(name.len() + 2).unwrap_or(1)));
    let steps_layout = Layout::horizontal(widths).spacing(1);
    let (cells, gaps) = steps_layout.split_with_spacers(steps);
    for &gap in gaps.iter() {
        frame.render_widget("›".dim(), gap);
    }
    for ((level, name), &cell) in Level::ALL.into_iter().zip(names).zip(cells.iter()) {
        let step = if level == volume.state {
            let current = Line::from(format!("[{name}]"));
            current.fg(colour_of(level)).reversed().bold()
        } else {
            Line::from(name).dim()
        };
        frame.render_widget(step.centered(), Rect { height: 1, ..cell });
        if let Some(below) = cell.rows().nth(1) {
            frame.render_widget(threshold(volume, level).centered().dim(), below);
        }
    }
    frame.render_widget(Paragraph::new(outlook_of(volume)), outlook);
}

fn threshold(volume: &Volume, level: Level) -> Line<'static> {
    match level.number().checked_sub(1) {
        None => format!("> {}", Bytes(volume.thresholds_bytes[0])).into(),
        Some(index) => format!("≤ {}", Bytes(volume.thresholds_bytes[index])).into(),
    }
}

/// The lines beneath the ladder, most urgent first, because a short screen shows only the first few.
fn outlook_of(volume: &Volume) -> Vec<Line<'static>> {
    let lacks_inodes = (volume.cause.as_ref()).is_some_and(|cause| cause.kind == "free_inodes");
    let next = match (
        volume.forecast.as_ref().map(phrases::forecast),
        phrases::time_to_full(volume),
    ) {
        (Some(level), Some(full)) => format!("{level}; {full}"),
        (Some(text), None) | (None, Some(text)) => text,
        _ if volume.state == Level::Emergency => "none: this is the last level".to_owned(),
        _ if lacks_inodes => "none in sight: free inodes are not falling".to_owned(),
        _ => "none in sight: free space is not falling".to_owned(),
    };
    let cause = volume.cause.as_ref().map(|cause| cause.message.clone());
    let facts = [
        ("stale", phrases::stale_reading(volume)),
        ("blame", blame::one_line(&volume.path, &volume.blame)),
        ("cause", cause),
        ("next", Some(next)),
        ("space", phrases::missing(volume)),
    ];
    let line = |(label, text): (&str, Option<String>)| {
        let label = format!("{label:<6}").dim();
        Some(Line::from(vec![label, visible(&text?)]))
    };
    facts.into_iter().filter_map(line).collect()
}

pub(super) fn draw_table(frame: &mut Frame, area: Rect, state: &State) {
    let volumes = &state.sample.status.volumes;
    let widths = [
        Length(area.width / 4 - 2),
        Length(20),
        Fill(1),
        Length(9),
        Length(10),
        Length(9),
    ];
    let [name, _, gauge, ..]: [Rect; 6] = Layout::horizontal(widths).spacing(1).areas(area);
    let name_width = usize::from(name.width.saturating_sub(2));

    let shown = usize::from(area.height.saturating_sub(1));
    let selected = state.volume().map(|(index, _)| index);
    let first = view::scroll(selected, shown);
    let rows = volumes.iter().enumerate().skip(first).take(shown);
    let rows = rows.map(|(index, volume)| {
        let colour = colour_of(volume.state);
        let name = shorten(&volume.path, name_width);
        let name = if Some(index) == selected {
            format!("> {name}").bold()
        } else {
            Span::raw(format!("  {name}"))
        };
        let (used, free) = bars::gauge(1.0 - phrases::free_ratio(volume), usize::from(gauge.width));
        let forecast = volume.forecast.as_ref();
        let next = forecast.map(|next| Seconds(next.seconds).to_string());
        Row::new([
            name.into(),
            volume.state.label().fg(colour).into(),
            Line::from(vec![used.fg(colour), free.dim()]).into(),
            right(Bytes(volume.free_bytes).to_string()),
            right(next.unwrap_or_default()),
            right(or_unknown(stall(volume))),
        ])
    });
    let headings = view::headings(vec![
        view::counted("VOLUME", first, shown, volumes.len()).into(),
        "LEVEL".into(),
        "USED".into(),
        right("FREE"),
        right("NEXT IN"),
        right("STALL"),
    ]);
    frame.render_widget(Table::new(rows, widths).header(headings), area);
}

/// The probe's stall figure if there is one. It is preferred because PSI covers the whole host.
fn stall(volume: &Volume) -> Option<String> {
    let stalls = volume.stall.iter();
    let stall = stalls.min_by_key(|stall| stall.source != "ebpf")?;
    Some(format!("{} {}", phrases::percent(stall.some), stall.source))
}
