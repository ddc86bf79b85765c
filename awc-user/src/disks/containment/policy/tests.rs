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

fn releasing(released: u64) -> Delta {
    Delta { added: 0, released }
}

/// A volume, and tenants on it that may be frozen.
struct Model {
    free: u64,
    now: Duration,
    loss: VolumeLoss,
    tenants: Vec<Growth>,
}

impl Model {
    fn new(free: u64, tenants: usize) -> Self {
        Self {
            free,
            now: Duration::ZERO,
            loss: VolumeLoss::default(),
            tenants: Vec::from_iter((0..tenants).map(|_| Growth::default())),
        }
    }

    /// One reading, which shows exactly what the tenants and the unfreezable writers did.
    fn tick(&mut self, deltas: &[Delta], unfreezable: Delta) {
        let all = || deltas.iter().chain([&unfreezable]);
        let released: u64 = all().map(|delta| delta.released).sum();
        let added = all().map(|delta| delta.added).sum();
        self.read(
            (self.free + released).saturating_sub(added),
            deltas,
            unfreezable,
        );
    }

    fn read(&mut self, free: u64, deltas: &[Delta], unfreezable: Delta) {
        self.now += TICK;
        let interval = Interval {
            now: self.now,
            elapsed: TICK,
            free_before: std::mem::replace(&mut self.free, free),
            headroom: headroom(free),
        };
        self.loss.advance(&interval, unfreezable);
        for (growth, &delta) in self.tenants.iter_mut().zip(deltas) {
            growth.advance(&interval, delta, &self.loss);
        }
    }

    fn is_to_blame(&self, tenant: usize) -> bool {
        self.tenants[tenant].is_to_blame(&headroom(self.free), &self.loss)
    }

    /// Lets the only tenant write until it is to blame, and returns the free MiB at that moment.
    fn stopped_at(&mut self, rate: u64, unfreezable_rate: u64) -> Option<u64> {
        while self.free > 0 {
            self.tick(&[adding(rate)], adding(unfreezable_rate));
            if self.is_to_blame(0) {
                return Some(self.free / MIB);
            }
        }
        None
    }
}

/// Runs writers that each add their rate at every tick, until the first in the list is frozen.
/// Returns the free space at which each writer was frozen.
fn race(free: u64, rates: &[u64]) -> Vec<Option<u64>> {
    let (mut model, mut stopped) = (Model::new(free, rates.len()), vec![None; rates.len()]);
    while stopped[0].is_none() {
        let writers = rates.iter().zip(&stopped);
        let deltas = writers.map(|(&rate, stopped)| adding(stopped.map_or(rate, |_| 0)));
        model.tick(&Vec::from_iter(deltas), adding(0));
        for (tenant, stopped) in stopped.iter_mut().enumerate() {
            *stopped = stopped.or(model.is_to_blame(tenant).then_some(model.free));
        }
    }
    stopped
}

#[test]
fn a_fast_writer_stops_at_level_3_and_a_slow_one_at_level_4() {
    let stopped_at = |rate| race(2048 * MIB, &[rate])[0].unwrap() / MIB;
    assert!((240..=256).contains(&stopped_at(8 * MIB)));
    assert_eq!(stopped_at(MIB / 64), 170);
}

#[test]
fn nobody_is_blamed_for_more_than_the_volume_lost() {
    let mut model = Model::new(100 * MIB, 1);
    (0..1000).for_each(|_| model.read(100 * MIB, &[adding(MIB)], adding(0)));
    assert!(!model.is_to_blame(0));
}

#[test]
fn temporary_files_are_not_growth_and_do_not_clear_a_slow_hog() {
    let mut model = Model::new(200 * MIB, 2);
    let is_stopped = (0..1000).any(|tick| {
        let temporary = match tick % 20 {
            0 => adding(16 * MIB),
            19 => releasing(16 * MIB),
            _ => adding(0),
        };
        model.tick(&[adding(MIB / 8), temporary], adding(0));
        assert!(!model.is_to_blame(1));
        model.is_to_blame(0)
    });
    assert!(is_stopped && model.free > headroom(0).emergency);
}

#[test]
fn deleting_old_files_earns_no_right_to_fill_the_volume() {
    let mut model = Model::new(100 * MIB, 1);
    model.tick(&[releasing(900 * MIB)], adding(900 * MIB));
    model.tick(&[adding(30 * MIB)], adding(0));
    assert_eq!(model.tenants[0].taken(), 30 * MIB);
}

#[test]
fn a_small_grower_is_spared_while_an_unfreezable_writer_fills_the_volume() {
    assert_eq!(Model::new(900 * MIB, 1).stopped_at(MIB / 8, MIB), None);
}

#[test]
fn a_hog_is_stopped_beside_an_unfreezable_writer_as_fast_as_itself() {
    assert!(Model::new(900 * MIB, 1).stopped_at(MIB, MIB) > Some(240));
}

#[test]
fn a_hog_that_follows_an_unfreezable_writer_is_stopped_before_the_volume_fills() {
    for (left, expected) in [(200, 142), (100, 79), (40, 29)] {
        let mut model = Model::new(2048 * MIB, 1);
        model.tick(&[adding(0)], adding((2048 - left) * MIB));
        assert_eq!(model.stopped_at(MIB, 0), Some(expected));
    }
}

#[test]
fn a_grant_holds_room_until_it_is_used_or_its_call_stops_making_progress() {
    let mut model = Model::new(900 * MIB, 1);
    model.tenants[0].grant(Duration::ZERO, 100 * MIB);
    (0..320).for_each(|_| model.tick(&[adding(MIB / 8)], adding(0)));
    assert_eq!(model.tenants[0].pending(), 60 * MIB);
    (0..110).for_each(|_| model.tick(&[adding(100)], adding(0)));
    assert_eq!(model.tenants[0].pending(), 0);
}

#[test]
fn what_is_written_during_a_scan_counts_on_top_of_it() {
    let mut estimate = Estimate::default();
    estimate.advance(adding(70));
    estimate.begin_scan();
    let (added, released) = (30, 25);
    estimate.advance(Delta { added, released });
    estimate.end_scan(50);
    assert_eq!(estimate.used(), 55);
    assert!(estimate.is_stale(100) && !estimate.is_stale(110));
}

#[test]
fn a_deletion_that_may_be_outside_the_uppers_buys_no_room_in_them() {
    let mut estimate = Estimate::default();
    estimate.end_scan(50);
    let mut used_after = |added, released| {
        estimate.advance(Delta { added, released });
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
        let mut model = Model::new(free + before, 1);
        model.tick(&[adding(before)], adding(0));
        let room = model.tenants[0].max_grant(&headroom(free), 0);
        model.tick(&[adding(room)], adding(0));
        prop_assert!(room == 0 || !model.is_to_blame(0));
    }
}
