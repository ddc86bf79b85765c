//! Timings that were taken in pairs, ours and then a peer's.

use crate::report::{percentile, row};

/// The least, the median and the greatest of the ratios within pairs.
pub(crate) type Spread = [f64; 3];

/// Prints a row whose target is for the median.
pub(crate) fn ratio_row(what: &str, pairs: &[(f64, f64)], peer: &str, most: f64) -> Spread {
    let of = |pick: fn(&(f64, f64)) -> f64| pairs.iter().map(pick).collect::<Vec<_>>();
    let ratios = of(|(ours, theirs)| ours / theirs);
    let [least, median, greatest] = [0, 50, 100].map(|percent| percentile(&ratios, percent));
    let figures = format!(
        "{median:.2}x ({least:.2} to {greatest:.2}): {:.3} s, {peer} {:.3} s",
        percentile(&of(|pair| pair.0), 50),
        percentile(&of(|pair| pair.1), 50),
    );
    row(what, &figures, &format!("at most {most}x"), median <= most);
    [least, median, greatest]
}
