//! Runs the forecast over simulated volumes. Times are in seconds, and every trace is seeded.

use std::{ops::Range, time::Duration};

use super::Trend;

const MIB: f64 = 1024.0 * 1024.0;
const GIB: f64 = 1024.0 * MIB;
const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
const SEEDS: Range<u32> = 0..4;

/// A number from 0 to 1 that depends only on `seed` and on the whole part of `index`.
fn random(seed: u32, index: f64) -> f64 {
    let mut bits = index.floor().to_bits() ^ u64::from(seed).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    for _ in 0..3 {
        bits = (bits ^ (bits >> 31)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    }
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// A writer that adds `size` over `length` seconds, at time 0 and then once in each `period`.
fn bursts(now: f64, size: f64, period: f64, length: f64) -> f64 {
    let now = now.max(0.0);
    size * ((now / period).floor() + (now % period / length).min(1.0))
}

/// Eight jobs that each keep writing and deleting a file of up to 100 MiB.
fn temporary_files(seed: u32, now: f64) -> f64 {
    let job = |job: u32| {
        let turn = now / (7.0 + 23.0 * f64::from(job));
        let size = (200.0 * random(8 * seed + job + 100, turn) - 100.0).max(0.0);
        size * MIB * (3.0 * turn.fract()).min(1.0)
    };
    (0..8).map(job).sum()
}

struct Volume {
    trend: Trend,
    now: f64,
    total: f64,
    /// The mean time between readings.
    poll: f64,
    seed: u32,
    used: Box<dyn Fn(f64) -> f64>,
}

impl Volume {
    /// A volume of 100 GiB with 10 GiB in use, besides what `used` gives for each time.
    fn new(seed: u32, start: f64, used: impl Fn(f64) -> f64 + 'static) -> Self {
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
    fn run(&mut self, end: f64, mut check: impl FnMut(f64, Option<f64>)) {
        while self.now < end {
            let free = (self.total - (self.used)(self.now)) as u64;
            let at = Duration::from_secs_f64(self.now + 2.0 * DAY);
            self.trend.record(at, free, self.total as u64);
            check(self.now, self.trend.fit.map(|fit| fit.rate));
            self.now += self.poll * (0.9 + 0.2 * random(self.seed, self.now * 1000.0));
        }
    }

    fn skip_to(&mut self, end: f64) {
        self.run(end, |_, _| {});
    }

    #[track_caller]
    fn expect_none_until(&mut self, end: f64) {
        let mut wrong = None;
        self.run(end, |now, rate| wrong = wrong.or(rate.zip(Some(now))));
        assert_eq!(wrong, None, "(rate, time) with seed {}", self.seed);
    }

    /// Every forecast until `end` must be within 20% of `expected`.
    #[track_caller]
    fn expect_until(&mut self, end: f64, expected: f64) {
        let mut wrong = None;
        self.run(end, |now, rate| {
            let ratio = rate.unwrap_or(0.0) / expected;
            wrong = wrong.or(((ratio - 1.0).abs() > 0.2).then_some((ratio, now)));
        });
        assert_eq!(wrong, None, "(ratio, time) with seed {}", self.seed);
    }
}

#[test]
fn small_steps_give_a_steady_rate_from_the_third() {
    for (seed, log_rate) in SEEDS.flat_map(|seed| [(seed, 0.0), (seed, 2000.0)]) {
        let used = move |now| bursts(now, 4.0 * MIB, 10.0, 0.01) + log_rate * now;
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(21.5);
        volume.expect_until(HOUR, 0.4 * MIB);
    }
}

#[test]
fn rare_bursts_give_a_steady_rate_even_during_a_burst() {
    for (seed, length) in SEEDS.zip([0.01, 2.0, 5.0, 30.0]) {
        let used = move |now| bursts(now, 100.0 * MIB, 600.0, length) + 500.0 * now;
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(1202.0 + length);
        volume.expect_until(5.0 * HOUR, 100.0 * MIB / 600.0);
    }
}

#[test]
fn a_fast_writer_after_a_quiet_day_is_seen_within_two_seconds() {
    for (seed, leak) in SEEDS.zip([0.0, 0.0, 1e4, 1e5]) {
        let used = move |now: f64| 200.0 * MIB * now.max(0.0) + leak * now;
        let mut volume = Volume::new(seed, -DAY, used);
        volume.poll = 10.0;
        volume.skip_to(-20.0);
        volume.poll = 1.0;
        volume.skip_to(0.0);
        volume.poll = 0.004;
        volume.skip_to(2.0);
        assert!(volume.trend.fill_rate() > Some(100 << 20));
        volume.skip_to(3.0);
        volume.expect_until(60.0, 200.0 * MIB);
    }
}

#[test]
fn a_slow_leak_is_seen_under_temporary_files() {
    let rate = 90.0 * GIB / (5.0 * DAY);
    for (seed, poll) in SEEDS.zip([1.0, 5.0, 20.0, 60.0]) {
        let mut volume = Volume::new(seed, 0.0, move |now| {
            rate * now + temporary_files(seed, now)
        });
        volume.poll = poll;
        volume.skip_to(3.0 * HOUR);
        volume.expect_until(DAY * (poll / 3.0).min(4.0), rate);
    }
}

#[test]
fn a_forecast_ends_soon_after_its_writer_stops() {
    for (seed, length) in SEEDS.zip([5.0, 60.0, 600.0, HOUR]) {
        let used = move |now: f64| 10.0 * MIB * now.clamp(0.0, length);
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(4.0);
        volume.expect_until(length, 10.0 * MIB);
        volume.skip_to(length + 5.0);
        volume.expect_none_until(3.0 * length + 100.0);

        let used = |now: f64| bursts(now.min(305.0), 4.0 * MIB, 10.0, 0.01);
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(330.0);
        volume.expect_none_until(2000.0);
    }
}

#[test]
fn a_stopped_writer_leaves_the_rate_of_those_that_go_on() {
    for seed in SEEDS {
        let used = |now: f64| 100.0 * MIB * now.clamp(0.0, 60.0) + 1e5 * now;
        let mut volume = Volume::new(seed, -HOUR, used);
        volume.skip_to(66.0);
        volume.expect_until(HOUR, 1e5);
    }
}

#[test]
fn a_change_of_speed_is_followed() {
    for (seed, after) in SEEDS.zip([0.1, 0.5, 2.0, 10.0]) {
        let used = move |now: f64| MIB * if now < 0.0 { now } else { after * now };
        let mut volume = Volume::new(seed, -600.0, used);
        volume.skip_to(10.0);
        volume.expect_until(300.0, after * MIB);
    }
}

#[test]
fn the_forecast_starts_afresh_after_a_large_deletion() {
    for (seed, deleted) in SEEDS.zip([0.5, 2.0, 5.0, 9.0]) {
        let used = move |now: f64| match now < 600.0 {
            true => 10.0 * MIB * now,
            false => 6000.0 * MIB - deleted * GIB + 2.0 * MIB * (now - 630.0).max(0.0),
        };
        let mut volume = Volume::new(seed, 0.0, used);
        volume.skip_to(600.0);
        volume.expect_none_until(630.0);
        volume.skip_to(635.0);
        volume.expect_until(HOUR, 2.0 * MIB);
    }
}

#[test]
fn one_step_or_two_are_no_trend() {
    for (seed, poll) in SEEDS.zip([0.004, 0.1, 1.0, 60.0]) {
        let used = |now: f64| bursts(now.min(150.0), GIB, 100.0, 0.7);
        let mut volume = Volume::new(seed, -100.0, used);
        volume.poll = poll;
        volume.expect_none_until(1000.0);
    }
}

#[test]
fn a_sawtooth_is_no_trend_after_three_cycles() {
    for (seed, period) in SEEDS.zip([8.0, 60.0, 600.0, HOUR]) {
        let mut volume = Volume::new(seed, 0.0, move |now| GIB * (now / period).fract());
        volume.skip_to(3.0 * period);
        volume.expect_none_until(10.0 * period);
    }
}

#[test]
fn a_sawtooth_hides_neither_a_faster_writer_nor_a_tooth_that_will_not_fit() {
    let log = |now: f64| 5.0 * GIB * (now / HOUR).fract();
    let used = move |now: f64| log(now) + 100.0 * MIB * (now - 4.5 * HOUR).max(0.0);
    let mut volume = Volume::new(0, 0.0, used);
    volume.skip_to(4.5 * HOUR + 4.0);
    volume.expect_until(4.5 * HOUR + 60.0, 100.0 * MIB);

    let mut volume = Volume::new(0, 0.0, log);
    volume.skip_to(4.0 * HOUR);
    volume.total = 14.0 * GIB;
    volume.skip_to(4.6 * HOUR);
    volume.expect_until(4.75 * HOUR, 5.0 * GIB / HOUR);
}

#[test]
fn noise_is_no_trend() {
    for seed in SEEDS {
        let mut volume = Volume::new(seed, 0.0, move |now| temporary_files(seed, now));
        volume.skip_to(900.0);
        volume.expect_none_until(12.0 * HOUR);

        let mut volume = Volume::new(seed, 0.0, move |now| 50.0 * MIB * random(seed, now));
        volume.skip_to(30.0);
        volume.expect_none_until(2.0 * HOUR);
    }
}

/// XFS holds 4, 16, 32 and 64 MiB for a file of 4, 8, 16 and 32 MiB that is being appended to.
#[test]
fn preallocation_in_doubling_steps_gives_the_rate_of_the_writer() {
    for (seed, log_rate) in SEEDS.zip([0.0, 0.0, 500.0, 2000.0]) {
        let used = move |now: f64| {
            let size = bursts(now.min(2995.0), 4.0 * MIB, 10.0, 1e-9);
            let held = match size > 5.0 * MIB && now < 3000.0 {
                true => 2.0 * size.log2().floor().exp2(),
                false => size,
            };
            held + log_rate * now.min(2995.0)
        };
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(72.0);
        volume.expect_until(3000.0, 0.4 * MIB);
        volume.skip_to(6000.0);
        volume.expect_none_until(3.0 * HOUR);
    }
}

#[test]
fn a_resize_changes_the_time_and_not_the_rate() {
    let mut volume = Volume::new(0, 0.0, |now| MIB * now);
    volume.skip_to(100.0);
    for total in [200.0 * GIB, 20.0 * GIB] {
        volume.total = total;
        volume.expect_until(volume.now + 100.0, MIB);
        let expected = (total - 10.0 * GIB) / MIB - volume.now;
        let seconds = volume.trend.time_to_full().map(|time| time.as_secs_f64());
        assert!(seconds.is_some_and(|seconds| (seconds - expected).abs() < 5.0));
    }
}

#[test]
fn less_than_one_inode_a_second_has_a_forecast() {
    let mut trend = Trend::default();
    for second in 0..=600 {
        trend.record(Duration::from_secs(second), 1010 - second / 60, 2000);
    }
    let seconds = trend.time_to_full().map(|time| time.as_secs_f64().round());
    assert_eq!(seconds, Some(60_000.0));
}

#[test]
fn a_full_volume_has_no_time_left_and_an_idle_one_has_no_forecast() {
    let mut trend = Trend::default();
    assert_eq!(trend.time_to_full(), None);
    trend.record(Duration::ZERO, 5, 100);
    assert_eq!(trend.time_to_full(), None);
    trend.record(Duration::from_millis(4), 0, 100);
    assert_eq!(trend.time_to_full(), Some(Duration::ZERO));

    Volume::new(0, 0.0, |now| 100.0 * now).expect_none_until(100.0);
}

#[test]
fn the_history_stays_small() {
    let mut volume = Volume::new(0, 0.0, |now| 1e4 * (now + random(0, now)));
    for (poll, end) in [(60.0, 20.0 * DAY), (0.4, 20.0 * DAY + HOUR)] {
        volume.poll = poll;
        volume.skip_to(end);
        assert!(volume.trend.floor.corners().len() < 400);
    }
}
