use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const MIB: u64 = 1 << 20;
const TICK: Duration = Duration::from_millis(10);

fn zone(free: u64) -> Zone {
    Zone {
        resource: Resource::Bytes,
        free,
        start: 256 * MIB,
        emergency: 256 * MIB / 3,
    }
}

fn step(free_before: u64, free: u64) -> Step {
    Step {
        now: Duration::ZERO,
        elapsed: TICK,
        free_before,
        zone: zone(free),
        preallocates: false,
        sees_releases: true,
    }
}

fn adding(added: u64) -> Flow {
    Flow { added, released: 0 }
}

/// Runs writers that each add so much a tick, until the first is stopped. Returns the free space
/// at which each was.
fn race(mut free: u64, rates: &[u64]) -> Vec<Option<u64>> {
    let mut writers = Vec::from_iter(rates.iter().map(|&rate| (rate, Share::default(), None)));
    while writers[0].2.is_none() {
        let running = writers.iter().filter(|(_, _, stopped)| stopped.is_none());
        let step = step(free, free - running.map(|(rate, ..)| rate).sum::<u64>());
        for (rate, share, stopped) in writers.iter_mut().filter(|writer| writer.2.is_none()) {
            share.advance(&step, adding(*rate));
            *stopped = share.is_to_blame(&step.zone).then_some(step.zone.free);
        }
        free = step.zone.free;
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
    let mut share = Share::default();
    for _ in 0..1000 {
        assert_eq!(share.advance(&step(100 * MIB, 100 * MIB), adding(MIB)), 0);
    }
    assert!(!share.is_to_blame(&zone(100 * MIB)));
}

#[test]
fn temporary_files_are_not_growth_while_another_fills_the_volume() {
    let mut share = Share::default();
    for free in (90..256).rev().map(|free| free * MIB) {
        share.advance(
            &step(free + MIB, free),
            Flow {
                added: 9 * MIB,
                released: 9 * MIB,
            },
        );
        assert!(!share.is_to_blame(&zone(free)));
    }
}

#[test]
fn a_neighbours_temporary_files_do_not_clear_a_slow_hog() {
    for (lifetime, sees_releases) in [(1, true), (19, true), (19, false)] {
        let (mut share, mut free) = (Share::default(), 200 * MIB);
        let is_stopped = (0..1000).any(|tick| {
            let before = free;
            free -= MIB / 8;
            match tick % 20 {
                0 => free -= 32 * MIB,
                age if age == lifetime => free += 32 * MIB,
                _ => {}
            }
            let step = Step {
                sees_releases,
                ..step(before, free)
            };
            share.advance(&step, adding(MIB / 8));
            share.is_to_blame(&zone(free))
        });
        assert!(is_stopped && free > zone(0).emergency, "{lifetime}: {free}");
    }
}

#[test]
fn what_a_tenant_has_deleted_is_not_held_against_it_when_others_fill_the_volume() {
    let mut share = Share::default();
    share.advance(&step(200 * MIB, 160 * MIB), adding(40 * MIB));
    share.advance(&step(160 * MIB, 200 * MIB), adding(1));
    let (added, released) = (0, 40 * MIB);
    share.advance(&step(200 * MIB, 240 * MIB), Flow { added, released });
    share.advance(&step(240 * MIB, 120 * MIB), adding(4096));
    assert_eq!(share.weight(), 4096);
}

#[test]
fn a_tenants_own_temporary_files_are_not_growth_where_no_probe_sees_them_go() {
    let mut share = Share::default();
    let step = |before, free| Step {
        sees_releases: false,
        ..step(before, free)
    };
    for _ in 0..100 {
        share.advance(&step(200 * MIB, 168 * MIB), adding(32 * MIB));
        assert!(!share.is_to_blame(&zone(168 * MIB)));
        share.advance(&step(168 * MIB, 200 * MIB), adding(1));
    }
}

#[test]
fn growth_is_counted_whether_the_volume_shows_it_late_or_early() {
    let mut late = Share::default();
    assert_eq!(late.advance(&step(900, 900), adding(50)), 0);
    assert_eq!(late.advance(&step(900, 850), adding(0)), 50);

    let mut early = Share::default();
    let xfs = |before, free| Step {
        preallocates: true,
        ..step(before, free)
    };
    assert_eq!(early.advance(&xfs(900, 800), adding(50)), 50);
    assert_eq!(early.advance(&xfs(800, 800), adding(50)), 50);
}

#[test]
fn a_promise_holds_room_until_it_is_taken_or_lapses() {
    let mut share = Share::default();
    share.promise(Duration::ZERO, 100);
    share.advance(&step(900, 860), adding(40));
    assert_eq!(share.promised(), 60);
    share.advance(
        &Step {
            now: Duration::from_secs(1),
            ..step(860, 860)
        },
        adding(0),
    );
    assert_eq!(share.promised(), 0);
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
        estimate.advance(Flow { added, released }, added);
        estimate.used()
    };
    assert_eq!([used_after(9, 0), used_after(0, 4)], [59, 55]);
    assert_eq!([used_after(0, 40), used_after(7, 0)], [50, 57]);
}

#[test]
fn a_costly_scan_is_repeated_seldom_unless_somebody_waits() {
    let pace = Pace {
        ended_at: Duration::ZERO,
        took: Duration::from_secs(2),
    };
    let is_due = |urge, seconds| pace.is_due(urge, Duration::from_secs(seconds));
    assert!(is_due(Urge::Now, 0));
    assert!(!is_due(Urge::Stale, 99) && is_due(Urge::Stale, 100));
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
        prop_assert!(stopped.iter().all(|free| free.is_some_and(|free| free > zone(0).emergency)));
    }

    #[test]
    fn taking_the_room_that_is_offered_is_never_to_blame(free in 0..600 * MIB, before in 0..300 * MIB) {
        let mut share = Share::default();
        share.advance(&step(free + before, free), adding(before));
        let room = share.room(&zone(free), 0);
        share.advance(&step(free, free - room), adding(room));
        prop_assert!(room == 0 || !share.is_to_blame(&zone(free - room)));
    }
}
