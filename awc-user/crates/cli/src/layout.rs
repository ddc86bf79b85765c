//! Paragraphs and tables of plain text. All text is escaped with [`Visible`] first, and is measured
//! in terminal cells.

use awc_text::Visible;
use ratatui::{style::Style, text::Span};

pub(super) use self::Align::{Left, Right};

const PAGE_WIDTH: usize = 80;
/// The length of the longest valid snapshot or workspace name. A wider cell, which only a path or
/// a cgroup's name can be, does not stretch its column: the rest of its row goes on the next line.
const MAX_COLUMN_WIDTH: usize = 128;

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

/// Fits `text` into `cells` by leaving out its middle, since names and paths differ at their ends.
pub(super) fn shorten(text: &str, cells: usize) -> String {
    let whole = Span::raw(Visible(text).to_string());
    if whole.width() <= cells {
        return whole.content.into_owned();
    }
    let Some(room) = cells.checked_sub(1) else {
        return String::new();
    };
    let graphemes = whole.styled_graphemes(Style::new());
    let graphemes: Vec<_> = graphemes.map(|grapheme| grapheme.symbol).collect();
    let head = graphemes[..fitting(graphemes.iter(), room / 3)].concat();
    let kept = fitting(graphemes.iter().rev(), room - width(&head).min(room));
    format!("{head}…{}", graphemes[graphemes.len() - kept..].concat())
}

/// How many of `graphemes` fit into `cells`.
fn fitting<'a>(graphemes: impl Iterator<Item = &'a &'a str>, cells: usize) -> usize {
    let left = |left: &mut usize, grapheme: &&str| {
        *left = left.checked_sub(width(grapheme))?;
        Some(())
    };
    graphemes.scan(cells, left).count()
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
    for row in rows {
        cells.push(row.map(|cell| Visible(&cell).to_string()));
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = cells.iter().map(|row| width(&row[column]));
        let fitting = widths.filter(|&width| width <= MAX_COLUMN_WIDTH);
        fitting.max().unwrap_or(0)
    });
    let mut lines = Vec::new();
    for row in &cells {
        let mut line = String::new();
        for (column, cell) in row.iter().enumerate() {
            let padding = " ".repeat(widths[column].saturating_sub(width(cell)));
            line += &match columns[column].1 {
                Left => format!("{cell}{padding}  "),
                Right => format!("{padding}{cell}  "),
            };
            if width(cell) > widths[column] && column + 1 < N {
                lines.push(line.trim_end().to_owned());
                line = " ".repeat(widths[..=column].iter().map(|width| width + 2).sum());
            }
        }
        lines.push(line.trim_end().to_owned());
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_keep_columns_in_line() {
        let rows = [["构建", "1"], ["a\n", "22"]].map(|row| row.map(str::to_owned));
        let lines = table([("NAME", Left), ("N", Right)], rows);
        assert_eq!(lines, ["NAME   N", "构建   1", r"a\n   22"]);
    }

    #[test]
    fn the_longest_valid_name_widens_its_column() {
        let rows = [["x".repeat(128), "1".into()], ["a".into(), "2".into()]];
        let lines = table([("NAME", Left), ("N", Right)], rows);
        assert_eq!(Vec::from_iter(lines.iter().map(String::len)), [131; 3]);
    }

    #[test]
    fn a_longer_cell_moves_the_rest_of_its_row_down_and_stretches_no_other() {
        let rows = [["x".repeat(500), "1".into()], ["a".into(), "2".into()]];
        let lines = table([("NAME", Left), ("N", Right)], rows);
        assert_eq!(lines[1..], [&*"x".repeat(500), "      1", "a     2"]);
    }

    #[test]
    fn shortened_text_keeps_both_ends_and_fits() {
        assert_eq!(shorten("/srv/builds/deps/out.rlib", 13), "/srv…out.rlib");
        for cells in 0..40 {
            assert!(width(&shorten("构建🦀e\u{301}\x1b构建构建构建构建", cells)) <= cells);
        }
    }
}
