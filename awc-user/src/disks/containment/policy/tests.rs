//! Tests of the rules for freezing and thawing.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const MIB: u64 = 1 << 20;
const TICK: Duration = Duration::from_millis(10);

fn adding(added: u64) -> Delta {
    Delta { added, released: 0 }
}

fn headroom(free: u64) -> Headroom {
    Headroom {
        resource: Resource::Bytes,
        free,
        level_3: 256 * MIB,
        emergency: 256 * MIB / 3,
    }
}

fn interval(free_before: u64, free: u64) -> Interval {
    Interval {
        now: Duration::ZERO,
        elapsed: TICK,
        free_before,
        headroom: headroom(free),
        preallocates: false,
        sees_releases: true,
    }
}

/// Runs writers that each add their rate at every tick, until the first in the list is frozen.
/// Returns the free space at which each writer was frozen.
fn race(mut free: u64, rates: &[u64]) -> Vec<Option<u64>> {
    let mut writers = Vec::from_iter(rates.iter().map(|&rate| (rate, Growth::default(), None)));
    while writers[0].2.is_none() {
        let running = writers.iter().filter(|(_, _, stopped)| stopped.is_none());
        let interval = interval(free, free - running.map(|(rate, ..)| rate).sum::<u64>());
        for (rate, growth, stopped) in writers.iter_mut().filter(|writer| writer.2.is_none()) {
            growth.advance(&interval, adding(*rate));
            *stopped = growth
                .is_to_blame(&interval.headroom)
                .then_some(interval.headroom.free);
        }
        free = interval.headroom.free;
    }
    writers.into_iter().map(|writer| writer.2).collect()
}

#[test]
fn a_fast_writer_stops_at_level_3_and_a_slow_one_at_level_4() {
    let stopped_at = |rate| race(2048 * MIB, &[rate])[0].unwrap() / MIB;
    assert!((240..=256).contains(&stopped_at(8 * MIB)));
    assert_eq!(stopped_at(MIB / 64), 170);
}

#[test]
fn rewriting_is_not_growth_even_where_the_probes_cannot_tell() {
    let mut growth = Growth::default();
    for _ in 0..1000 {
        let charged = growth.advance(&interval(100 * MIB, 100 * MIB), adding(MIB));
        assert_eq!(charged, 0);
    }
    assert!(!growth.is_to_blame(&headroom(100 * MIB)));
}

#[test]
fn temporary_files_are_not_growth_while_another_fills_the_volume() {
    let mut growth = Growth::default();
    for free in (90..256).rev().map(|free| free * MIB) {
        let (added, released) = (9 * MIB, 9 * MIB);
        growth.advance(&interval(free + MIB, free), Delta { added, released });
        assert!(!growth.is_to_blame(&headroom(free)));
    }
}

#[test]
fn a_neighbours_temporary_files_do_not_clear_a_slow_hog() {
    for (lifetime, sees_releases) in [(1, true), (19, true), (19, false)] {
        let (mut growth, mut free) = (Growth::default(), 200 * MIB);
        let is_stopped = (0..1000).any(|tick| {
            let before = free;
            free -= MIB / 8;
            match tick % 20 {
                0 => free -= 32 * MIB,
                age if age == lifetime => free += 32 * MIB,
                _ => {}
            }
            let mut interval = interval(before, free);
            interval.sees_releases = sees_releases;
            growth.advance(&interval, adding(MIB / 8));
            growth.is_to_blame(&headroom(free))
        });
        let is_safe = is_stopped && free > headroom(0).emergency;
        assert!(is_safe, "{lifetime}: {free}");
    }
}

#[test]
fn what_a_tenant_has_deleted_is_not_held_against_it_when_others_fill_the_volume() {
    let mut growth = Growth::default();
    growth.advance(&interval(200 * MIB, 160 * MIB), adding(40 * MIB));
    growth.advance(&interval(160 * MIB, 200 * MIB), adding(1));
    let (added, released) = (0, 40 * MIB);
    growth.advance(&interval(200 * MIB, 240 * MIB), Delta { added, released });
    growth.advance(&interval(240 * MIB, 120 * MIB), adding(4096));
    assert_eq!(growth.taken(), 4096);
}

#[test]
fn a_tenants_own_temporary_files_are_not_growth_where_no_probe_sees_them_go() {
    let mut growth = Growth::default();
    let interval = |before, free| Interval {
        sees_releases: false,
        ..interval(before, free)
    };
    for _ in 0..100 {
        growth.advance(&interval(200 * MIB, 168 * MIB), adding(32 * MIB));
        assert!(!growth.is_to_blame(&headroom(168 * MIB)));
        growth.advance(&interval(168 * MIB, 200 * MIB), adding(1));
    }
}

#[test]
fn growth_is_counted_whether_the_volume_shows_it_late_or_early() {
    let mut late = Growth::default();
    assert_eq!(late.advance(&interval(900, 900), adding(50)), 0);
    assert_eq!(late.advance(&interval(900, 850), adding(0)), 50);

    let mut early = Growth::default();
    let xfs = |before, free| Interval {
        preallocates: true,
        ..interval(before, free)
    };
    assert_eq!(early.advance(&xfs(900, 800), adding(50)), 50);
    assert_eq!(early.advance(&xfs(800, 800), adding(50)), 50);
}

#[test]
fn a_grant_holds_room_until_it_is_taken_or_expires() {
    let mut growth = Growth::default();
    growth.grant(Duration::ZERO, 100);
    growth.advance(&interval(900, 860), adding(40));
    assert_eq!(growth.pending(), 60);
    let mut later = interval(860, 860);
    later.now = Duration::from_secs(1);
    growth.advance(&later, adding(0));
    assert_eq!(growth.pending(), 0);
}

#[test]
fn what_is_written_during_a_scan_counts_on_top_of_it() {
    let mut estimate = Estimate::default();
    estimate.advance(adding(70), 70);
    estimate.begin_scan();
    estimate.advance(adding(30), 5);
    estimate.end_scan(50);
    assert_eq!(estimate.used(), 55);
    assert!(estimate.is_stale(100) && !estimate.is_stale(110));
}

#[test]
fn a_deletion_that_may_be_outside_the_uppers_buys_no_room_in_them() {
    let mut estimate = Estimate::default();
    estimate.end_scan(50);
    let mut used_after = |added, released| {
        estimate.advance(Delta { added, released }, added);
        estimate.used()
    };
    assert_eq!([used_after(9, 0), used_after(0, 4)], [59, 55]);
    assert_eq!([used_after(0, 40), used_after(7, 0)], [50, 57]);
}

#[test]
fn a_costly_scan_is_repeated_seldom_unless_somebody_waits() {
    let timing = ScanTiming {
        ended_at: Duration::ZERO,
        took: Duration::from_secs(2),
    };
    let is_next_due = |trigger, seconds| timing.is_next_due(trigger, Duration::from_secs(seconds));
    assert!(is_next_due(ScanTrigger::Immediate, 0));
    assert!(!is_next_due(ScanTrigger::Stale, 99) && is_next_due(ScanTrigger::Stale, 100));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn hogs_stop_above_emergency_and_a_modest_writer_goes_on(
        mut rates in prop::collection::vec(MIB / 8..2 * MIB, 1..9),
    ) {
        rates.sort_unstable();
        rates.push(1024);
        let mut stopped = race(1024 * MIB, &rates);
        prop_assert_eq!(stopped.pop(), Some(None));
        prop_assert!(stopped.iter().all(|free| free.is_some_and(|free| free > headroom(0).emergency)));
    }

    #[test]
    fn taking_the_room_that_is_offered_is_never_to_blame(free in 0..600 * MIB, before in 0..300 * MIB) {
        let mut growth = Growth::default();
        growth.advance(&interval(free + before, free), adding(before));
        let room = growth.max_grant(&headroom(free), 0);
        growth.advance(&interval(free, free - room), adding(room));
        prop_assert!(room == 0 || !growth.is_to_blame(&headroom(free - room)));
    }
}
