//! What the daemon costs and how soon it reacts. Each row has its target and says if it is met.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

mod idle;
mod kernel_time;
mod mounts;
mod reaction;

use awc_tests::Sandbox;

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let only = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let parts: [(_, fn(&Sandbox)); 4] = [
        ("kernel_time", kernel_time::measure),
        ("reaction", reaction::measure),
        ("mounts", mounts::measure),
        ("idle", idle::measure),
    ];
    for (name, measure) in parts {
        if only.as_ref().is_none_or(|only| only == name) {
            measure(&sandbox);
        }
    }
}

fn row(what: &str, figures: &str, target: &str, is_met: bool) {
    let verdict = if is_met { "met" } else { "MISSED" };
    println!("{what:<42} {figures}  target {target}  {verdict}");
}

/// The value that `percent` of the samples are at or below.
fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
}
