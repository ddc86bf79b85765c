//! Splits the processor time of a measurement by who used it, to show where the bottleneck is.

use std::fs;

use awc_tests::Daemon;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};

use crate::report::percentile;

/// For each round, the processor seconds of the measured program, the daemon and the whole machine.
#[derive(Default)]
pub(crate) struct Spent(Vec<[f64; 3]>);

impl Spent {
    /// Records one round. `work` must wait for its program, because only reaped children are counted.
    pub(crate) fn on<T>(&mut self, daemon: &Daemon, work: impl FnOnce() -> T) -> T {
        let before = clocks(daemon);
        let (outcome, after) = (work(), clocks(daemon));
        self.0.push([0, 1, 2].map(|at| after[at] - before[at]));
        outcome
    }

    pub(crate) fn print(&self) {
        let median =
            |pick: fn(&[f64; 3]) -> f64| percentile(&Vec::from_iter(self.0.iter().map(pick)), 50);
        println!(
            "    processor time: the program {:.1} s, awcd {:.1} s, the server and the rest {:.1} s",
            median(|round| round[0]),
            median(|round| round[1]),
            median(|round| round[2] - round[1] - round[0]),
        );
    }
}

fn clocks(daemon: &Daemon) -> [f64; 3] {
    let children = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    let micros = (children.user_time() + children.system_time()).num_microseconds();
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let ticks = Vec::from_iter(
        stat.split_whitespace()
            .skip(1)
            .map_while(|word| word.parse::<f64>().ok()),
    );
    // Busy time is the user, nice, system, irq and softirq columns, in hundredths of a second.
    let busy: f64 = [0, 1, 2, 5, 6].iter().map(|&at| ticks[at]).sum();
    [
        micros as f64 / 1e6,
        daemon.processor_time().as_secs_f64(),
        busy / 100.0,
    ]
}
