//! How the benchmarks print their results.

pub(crate) fn row(what: &str, figures: &str, target: &str, is_met: bool) {
    let verdict = if is_met { "met" } else { "MISSED" };
    println!("{what:<42} {figures}  target {target}  {verdict}");
}

/// The value that `percent` of the samples are at or below.
pub(crate) fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}
