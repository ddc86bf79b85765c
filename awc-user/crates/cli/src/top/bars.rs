//! Bars made of block characters. An upright bar shows anything above zero, however small.

const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Rounds a quantity up for display.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates, and takes NaN to zero"
)]
pub(super) fn whole(value: f64) -> u64 {
    value.ceil() as u64
}

fn steps(ratio: f64, of: usize) -> usize {
    usize::try_from(whole(ratio * of as f64)).map_or(of, |steps| steps.min(of))
}

/// The cell in `row`, counted from the bottom, of a bar that fills `ratio` of `rows`.
pub(super) fn block(ratio: f64, row: usize, rows: usize) -> char {
    BLOCKS[steps(ratio, rows * 8).saturating_sub(row * 8).min(8)]
}

/// The filled and the empty part of a gauge.
pub(super) fn gauge(ratio: f64, cells: usize) -> (String, String) {
    // This rounds to the nearest cell, since rounding up would show a volume with room as full.
    let filled = steps(ratio, cells * 2) / 2;
    ("━".repeat(filled), "·".repeat(cells - filled))
}
