//! Compares timings that were taken in pairs. Each pair has AWC's time first, then the baseline's.

use crate::report::{percentile, row};

/// The least, the median and the greatest of the pairs' ratios.
pub(crate) type Spread = [f64; 3];

/// Prints one result. The target is met if the median ratio is at most `most`.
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
