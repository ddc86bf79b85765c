//! Simulated volumes and writers for the tests of the forecast. Times are in seconds.

use std::time::Duration;

use super::Trend;

pub(super) const MIB: f64 = 1024.0 * 1024.0;
pub(super) const GIB: f64 = 1024.0 * MIB;
pub(super) const HOUR: f64 = 3600.0;
pub(super) const DAY: f64 = 24.0 * HOUR;

/// A number from 0 to 1 that depends only on `seed` and on the whole part of `index`.
pub(super) fn random(seed: u32, index: f64) -> f64 {
    let mut bits = index.floor().to_bits() ^ u64::from(seed).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for _ in 0..3 {
        bits = (bits ^ (bits >> 31)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    }
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// A writer that adds `size` over `length` seconds, at time 0 and then once in each `period`.
pub(super) fn bursts(now: f64, size: f64, period: f64, length: f64) -> f64 {
    let now = now.max(0.0);
    size * ((now / period).floor() + (now % period / length).min(1.0))
}

/// Eight jobs that each keep writing and deleting a file of up to 100 MiB.
pub(super) fn temporary_files(seed: u32, now: f64) -> f64 {
    let job = |job: u32| {
        let turn = now / (7.0 + 23.0 * f64::from(job));
        let size = (200.0 * random(8 * seed + job + 100, turn) - 100.0).max(0.0);
        size * MIB * (3.0 * turn.fract()).min(1.0)
    };
    (0..8).map(job).sum()
}

pub(super) struct Volume {
    pub trend: Trend,
    pub now: f64,
    pub total: f64,
    /// The mean time between readings.
    pub poll: f64,
    seed: u32,
    used: Box<dyn Fn(f64) -> f64>,
}

impl Volume {
    /// A volume of 100 GiB with 10 GiB in use, besides what `used` gives for each time.
    pub(super) fn new(seed: u32, start: f64, used: impl Fn(f64) -> f64 + 'static) -> Self {
        Self {
            trend: Trend::default(),
            now: start,
            total: 100.0 * GIB,
            poll: 1.0,
            seed,
            used: Box::new(move |now| 10.0 * GIB + used(now)),
        }
    }

    /// Takes readings until the time `end`, and calls `check` with the time and rate after each.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    pub(super) fn run(&mut self, end: f64, mut check: impl FnMut(f64, Option<f64>)) {
        while self.now < end {
            let free = (self.total - (self.used)(self.now)) as u64;
            let at = Duration::from_secs_f64(self.now + 2.0 * DAY);
            self.trend.record(at, free, self.total as u64);
            check(self.now, self.trend.fit.map(|fit| fit.rate));
            self.now += self.poll * (0.9 + 0.2 * random(self.seed, self.now * 1000.0));
        }
    }

    pub(super) fn skip_to(&mut self, end: f64) {
        self.run(end, |_, _| {});
    }

    #[track_caller]
    pub(super) fn expect_none_until(&mut self, end: f64) {
        let mut wrong = None;
        self.run(end, |now, rate| wrong = wrong.or(rate.zip(Some(now))));
        assert_eq!(wrong, None, "(rate, time) with seed {}", self.seed);
    }

    /// Every forecast until `end` must be within 20% of `expected`.
    #[track_caller]
    pub(super) fn expect_until(&mut self, end: f64, expected: f64) {
        let mut wrong = None;
        self.run(end, |now, rate| {
            let ratio = rate.unwrap_or(0.0) / expected;
            wrong = wrong.or(((ratio - 1.0).abs() > 0.2).then_some((ratio, now)));
        });
        assert_eq!(wrong, None, "(ratio, time) with seed {}", self.seed);
    }
}
