//! The confidence interval of the median ratio of pairs of timings.

/// A 95% confidence interval reaches this many standard deviations to each side.
const DEVIATIONS: f64 = 1.96;

/// Prints the median ratio's confidence interval, which assumes only that the pairs are independent.
pub(crate) fn print_margin(pairs: &[(f64, f64)]) {
    let mut ratios = Vec::from_iter(pairs.iter().map(|(ours, theirs)| ours / theirs));
    ratios.sort_by(f64::total_cmp);
    // Of n ratios, the number below the true median is binomial: its mean is n / 2, and its
    // standard deviation is sqrt(n) / 2.
    let count = ratios.len() as f64;
    let lowest_rank = (count - DEVIATIONS * count.sqrt()) / 2.0;
    let is_outside = |rank: &usize| *rank as f64 <= lowest_rank;
    let left_out = (2..).take_while(is_outside).count();
    let (least, most) = (ratios[left_out], ratios[ratios.len() - 1 - left_out]);
    println!("    95% interval of the median of {count} pairs: {least:.3} to {most:.3}");
}
