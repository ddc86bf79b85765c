//! Runs the forecast over simulated volumes. Times are in seconds, and every trace is seeded.

use std::{ops::Range, time::Duration};

use super::{
    Trend,
    simulation::{DAY, GIB, HOUR, MIB, Volume, bursts, random, temporary_files},
};

const SEEDS: Range<u32> = 0..4;

#[test]
fn small_steps_give_a_steady_rate_from_the_third() {
    for (seed, log_rate) in SEEDS.flat_map(|seed| [(seed, 0.0), (seed, 2000.0)]) {
        let used = move |now| bursts(now, 4.0 * MIB, 10.0, 0.01) + log_rate * now;
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(21.5);
        volume.expect_until(400.0, 0.4 * MIB);
    }
}

#[test]
fn rare_bursts_give_a_steady_rate_even_during_a_burst() {
    for (seed, length) in SEEDS.zip([0.01, 2.0, 5.0, 30.0]) {
        let used = move |now| bursts(now, 100.0 * MIB, 600.0, length) + 500.0 * now;
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(1202.0 + length);
        volume.expect_until(HOUR, 100.0 * MIB / 600.0);
    }
}

#[test]
fn a_fast_writer_after_a_quiet_day_is_seen_within_two_seconds() {
    for (seed, leak) in SEEDS.zip([0.0, 0.0, 1e4, 1e5]) {
        let used = move |now: f64| 200.0 * MIB * now.max(0.0) + leak * now;
        let mut volume = Volume::new(seed, -DAY, used);
        volume.poll = 60.0;
        volume.skip_to(-100.0);
        volume.poll = 1.0;
        volume.skip_to(0.0);
        // The probes wake the daemon after 64 MiB.
        (volume.now, volume.poll) = (0.32, 0.004);
        volume.skip_to(2.0);
        assert!(volume.trend.fill_rate() > Some(100 << 20));
        volume.skip_to(3.0);
        volume.expect_until(60.0, 200.0 * MIB);
    }
}

#[test]
fn a_slow_leak_is_seen_under_temporary_files() {
    let rate = 90.0 * GIB / (5.0 * DAY);
    for (seed, poll) in SEEDS.zip([5.0, 20.0, 40.0, 60.0]) {
        let mut volume = Volume::new(seed, 0.0, move |now| {
            rate * now + temporary_files(seed, now)
        });
        volume.poll = poll;
        volume.skip_to(4.0 * HOUR);
        volume.expect_until(4.0 * HOUR + 1000.0 * poll, rate);
    }
}

#[test]
fn a_forecast_ends_soon_after_its_writer_stops() {
    for (seed, length) in SEEDS.zip([5.0, 20.0, 60.0, 600.0]) {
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
        let mut volume = Volume::new(seed, -300.0, used);
        volume.skip_to(66.0);
        volume.expect_until(700.0, 1e5);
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
        volume.expect_until(1200.0, 2.0 * MIB);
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
        volume.poll = (period / 200.0).max(1.0);
        volume.skip_to(3.0 * period);
        volume.expect_none_until(10.0 * period);
    }
}

#[test]
fn a_sawtooth_hides_neither_a_faster_writer_nor_a_tooth_that_will_not_fit() {
    let log = |now: f64| 5.0 * GIB * (now / HOUR).fract();
    let used = move |now: f64| log(now) + 100.0 * MIB * (now - 4.5 * HOUR).max(0.0);
    let mut volume = Volume::new(0, 0.0, used);
    volume.poll = 20.0;
    volume.skip_to(4.4 * HOUR);
    volume.poll = 1.0;
    volume.skip_to(4.5 * HOUR + 5.0);
    volume.expect_until(4.5 * HOUR + 60.0, 100.0 * MIB);

    let mut volume = Volume::new(0, 0.0, log);
    volume.poll = 20.0;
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
        volume.expect_none_until(2.0 * HOUR);

        let mut volume = Volume::new(seed, 0.0, move |now| 50.0 * MIB * random(seed, now));
        volume.skip_to(30.0);
        volume.expect_none_until(HOUR);
    }
}

/// XFS holds 4, 16, 32 and 64 MiB for a file of 4, 8, 16 and 32 MiB that is being appended to.
#[test]
fn preallocation_in_doubling_steps_gives_the_rate_of_the_writer() {
    for (seed, log_rate) in SEEDS.zip([0.0, 0.0, 500.0, 2000.0]) {
        let used = move |now: f64| {
            let size = bursts(now.min(995.0), 4.0 * MIB, 10.0, 1e-9);
            let held = match size > 5.0 * MIB && now < 1000.0 {
                true => 2.0 * size.log2().floor().exp2(),
                false => size,
            };
            held + log_rate * now.min(995.0)
        };
        let mut volume = Volume::new(seed, -100.0, used);
        volume.skip_to(32.0);
        volume.run(72.0, |now, rate| {
            let is_close = |rate: f64| (0.3..0.58).contains(&(rate / MIB));
            assert!(rate.is_some_and(is_close), "{rate:?} at {now}");
        });
        volume.expect_until(1000.0, 0.4 * MIB);
        volume.skip_to(3000.0);
        volume.expect_none_until(HOUR);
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
    for (poll, end) in [(900.0, 9.0 * DAY), (30.0, 9.2 * DAY), (0.5, 9.205 * DAY)] {
        volume.poll = poll;
        volume.skip_to(end);
        assert!(volume.trend.floor.corners().len() < 400);
    }
}
