//! A histogram of recent requests to the selected volume's devices. Latency doubles from
//! each bar to the next, and a single slow request still shows.

use awc_text::Seconds;
use ratatui::{
    Frame,
    layout::Rect,
    style::{Color, Stylize},
    text::Line,
    widgets::Paragraph,
};

use super::{bars, rates::LATENCY_POLLS, state::State, view};

pub(super) fn draw(frame: &mut Frame, area: Rect, state: &State) {
    let volume = state.volume();
    let devices = volume.map_or(&[][..], |(_, volume)| &volume.devices);
    let title = format!("Latency, {LATENCY_POLLS} s: {}", devices.join(" "));
    let area = view::pane(frame, area, &title);
    if let Err(reason) = &state.sample.devices {
        return view::note(frame, area, reason);
    }
    let counts = state.history.latency(devices);
    let Some(&tallest) = counts.iter().max().filter(|&&count| count > 0) else {
        return view::note(frame, area, "No requests seen.");
    };

    let width = usize::from(area.width);
    let rows = usize::from(area.height.saturating_sub(2));
    let pitch = (width / counts.len()).max(1);
    let bar_width = if pitch > 2 { pitch - 1 } else { pitch };
    let bar_row = |row| {
        let bar = |(bucket, &count): (usize, &u64)| {
            let block = bars::block(count as f64 / tallest as f64, row, rows);
            format!("{:pitch$}", block.to_string().repeat(bar_width)).fg(colour(bucket))
        };
        counts.iter().enumerate().map(bar).collect::<Line>()
    };
    let mut lines = vec![Line::from(summary(&counts))];
    lines.extend((0..rows).rev().map(bar_row));
    lines.push(Line::from(axis(counts.len(), pitch, width)).dim());
    frame.render_widget(Paragraph::new(lines), area);
}

/// The upper bound of a bucket, in seconds.
fn bound(bucket: usize) -> f64 {
    16e-6 * (bucket as f64).exp2()
}

fn label(bucket: usize) -> String {
    Seconds(bound(bucket)).to_string().replace(' ', "")
}

fn colour(bucket: usize) -> Color {
    match bound(bucket) {
        ..0.01 => Color::Green,
        ..0.1 => Color::Yellow,
        _ => Color::Red,
    }
}

fn summary(counts: &[u64]) -> String {
    let total: f64 = counts.iter().map(|&count| count as f64).sum();
    let quantile = |share: f64| {
        let mut seen = 0.0;
        let bounded = &counts[..counts.len() - 1];
        let bucket = bounded.iter().position(|&count| {
            seen += count as f64;
            seen >= total * share
        });
        match bucket {
            Some(bucket) => format!("<{}", label(bucket)),
            None => format!(">{}", label(bounded.len().saturating_sub(1))),
        }
    };
    format!("p50 {}  p99 {}", quantile(0.5), quantile(0.99))
}

/// Each label starts beneath the bar whose upper bound it gives.
fn axis(buckets: usize, pitch: usize, width: usize) -> String {
    let mut axis = String::new();
    for bucket in (0..buckets - 1).step_by(6_usize.div_ceil(pitch)) {
        let (start, label) = (bucket * pitch, label(bucket));
        if start + label.len() <= width {
            axis = format!("{axis:start$}{label}");
        }
    }
    axis
}
