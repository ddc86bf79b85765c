//! Paragraphs and tables of plain text. Everything passed in is made visible first,
//! and measured in terminal cells.

use ratatui::text::Span;

use crate::text::Visible;

const PAGE_WIDTH: usize = 80;
/// A longer cell pushes out its own row only, so one long name cannot stretch the rest.
const MAX_COLUMN_WIDTH: usize = 44;

pub(super) fn width(text: &str) -> usize {
    Span::raw(text).width()
}

/// Wraps `text` after `label`, with later lines indented to match. Words stay whole,
/// so that a long path can be copied.
pub(super) fn paragraph(label: &str, text: &str) -> Vec<String> {
    let mut line = Visible(label).to_string();
    let indent = width(&line);
    let mut used = indent;
    let mut lines = Vec::new();
    for word in Visible(text).to_string().split_inclusive(' ') {
        if used > indent && used + width(word.trim_end()) > PAGE_WIDTH {
            lines.push(line.trim_end().to_owned());
            line = " ".repeat(indent);
            used = indent;
        }
        line.push_str(word);
        used += width(word);
    }
    lines.push(line.trim_end().to_owned());
    lines
}

#[derive(Clone, Copy)]
pub(super) enum Align {
    Left,
    Right,
}

/// Lines up `rows` beneath the headings.
pub(super) fn table<const N: usize>(
    columns: [(&str, Align); N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut cells = vec![columns.map(|(heading, _)| heading.to_owned())];
    cells.extend(
        rows.into_iter()
            .map(|row| row.map(|cell| Visible(&cell).to_string())),
    );
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = cells.iter().map(|row| width(&row[column]));
        widths
            .filter(|&width| width <= MAX_COLUMN_WIDTH)
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let padded: [String; N] = std::array::from_fn(|column| {
            let cell = &row[column];
            let padding = " ".repeat(widths[column].saturating_sub(width(cell)));
            match columns[column].1 {
                Align::Left => format!("{cell}{padding}"),
                Align::Right => format!("{padding}{cell}"),
            }
        });
        padded.join("  ").trim_end().to_owned()
    };
    cells.iter().map(line).collect()
}
