//! A small chart of free space over time.

use awc_text::Bytes;

const COLUMNS: u64 = 60;
const ROWS: u64 = 4;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const LABEL_WIDTH: usize = 12;

/// `points` are times and free bytes, in order of time. Each column shows the lowest value in its
/// interval, so that no dip is lost. `labels` go under the two ends of the time axis.
pub(super) fn draw(points: &[(u64, u64)], until: u64, labels: [&str; 2]) -> Vec<String> {
    let Some(&(from, mut held)) = points.first() else {
        return Vec::new();
    };
    let span = until.saturating_sub(from).max(1);
    let top = points.iter().map(|point| point.1).max().unwrap_or(0).max(1);
    let mut points = points.iter().peekable();
    let height = |column: u64| {
        let end = from + span * (column + 1) / COLUMNS;
        let mut least = None;
        while let Some(&(_, free)) = points.next_if(|point| point.0 <= end) {
            (held, least) = (free, Some(free.min(least.unwrap_or(free))));
        }
        (u128::from(least.unwrap_or(held)) * u128::from(ROWS * 8)).div_ceil(top.into())
    };
    let heights: Vec<_> = (0..COLUMNS).map(height).collect();
    let row = |row: u64| {
        let filled =
            |height: &u128| EIGHTHS[height.saturating_sub((row * 8).into()).min(8) as usize];
        let label = (row + 1 == ROWS).then(|| Bytes(top).to_string());
        let label = label.unwrap_or_default();
        let bars = String::from_iter(heights.iter().map(filled));
        let line = format!("{label:>LABEL_WIDTH$} │{bars}");
        line.trim_end().to_owned()
    };
    let (width, [left, right]) = (heights.len(), labels);
    let axis = [
        format!("{:>LABEL_WIDTH$} └{}", "0 B free", "─".repeat(width)),
        format!(
            "{:LABEL_WIDTH$}  {left}{right:>rest$}",
            "",
            rest = width.saturating_sub(left.len())
        ),
    ];
    (0..ROWS).rev().map(row).chain(axis).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_dip_shorter_than_a_column_shows() {
        let points = [(0, 1024), (30_500, 0), (30_600, 512)];
        let lines = super::draw(&points, 60_000, ["a", "b"]);
        let (before, after) = ("█".repeat(30), "█".repeat(29));
        assert_eq!(lines[0], format!("     1.0 KiB │{before}"));
        assert_eq!(lines[3].trim_start(), format!("│{before} {after}"));
        assert_eq!(lines[5].chars().count(), lines[4].chars().count());
    }
}
