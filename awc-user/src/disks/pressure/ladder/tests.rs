//! Tests of how a volume's level rises and falls.

use awc_sys::space::Inodes;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::disks::pressure::Reserve;

/// A volume whose levels begin at 9000, 6000, 3000, 2000 and 1000 free bytes.
#[derive(Default)]
struct Volume {
    ladder: Ladder,
    inodes: Option<Inodes>,
    stalls: Vec<Stall>,
}

impl Volume {
    fn at(&mut self, millis: u64, free_bytes: u64) -> usize {
        let total_bytes = 60_000;
        let inputs = Inputs {
            space: Space {
                free_bytes,
                total_bytes,
                inodes: self.inodes,
            },
            thresholds: Reserve::default().derived(total_bytes),
            stalls: &self.stalls,
        };
        let now = Duration::from_millis(millis);
        self.ladder.step(&Policy::default(), &inputs, now);
        self.ladder.level().number()
    }

    fn with_inodes(free: u64, total: u64) -> Self {
        Self {
            inodes: Some(Inodes { free, total }),
            ..Self::default()
        }
    }

    fn with_stall(some: u64, full: u64) -> Self {
        let stall = Stall {
            source: Source::Ebpf,
            some: BasisPoints(some),
            full: BasisPoints(full),
        };
        Self {
            stalls: vec![stall],
            ..Self::default()
        }
    }
}

#[test]
fn each_level_begins_exactly_at_its_threshold() {
    for (below, at) in [9000, 6000, 3000, 2000, 1000].into_iter().enumerate() {
        assert_eq!(Volume::default().at(0, at + 1), below);
        assert_eq!(Volume::default().at(0, at), below + 1);
    }
}

#[test]
fn a_level_falls_only_after_the_delay_and_then_all_the_way() {
    let mut volume = Volume::default();
    assert_eq!(volume.at(0, 0), 5);
    assert_eq!(volume.at(4999, 50_000), 5);
    assert_eq!(volume.at(5000, 50_000), 0);
    assert_eq!(volume.ladder.cause(), None);
}

#[test]
fn a_level_holds_for_ever_within_the_margin() {
    let mut volume = Volume::default();
    assert_eq!(volume.at(0, 9000), 1);
    assert_eq!(volume.at(60_000, 9450), 1);
    assert_eq!(volume.at(65_000, 9451), 0);
    assert_eq!(volume.at(66_000, 9001), 0);
}

#[test]
fn few_inodes_escalate_but_never_lower() {
    assert_eq!(Volume::with_inodes(1025, 65_536).at(0, 50_000), 0);
    assert_eq!(Volume::with_inodes(1024, 65_536).at(0, 50_000), 3);
    assert_eq!(Volume::with_inodes(0, 65_536).at(0, 0), 5);
}

#[test]
fn a_volume_born_with_few_inodes_escalates_only_when_they_are_used() {
    assert_eq!(Volume::with_inodes(245, 256).at(0, 50_000), 0);
    assert_eq!(Volume::with_inodes(0, 256).at(0, 50_000), 3);
}

#[test]
fn stall_escalates_at_its_thresholds_and_names_itself() {
    assert_eq!(Volume::with_stall(4999, 4999).at(0, 50_000), 0);
    assert_eq!(Volume::with_stall(5000, 0).at(0, 50_000), 2);
    let mut hung = Volume::with_stall(8000, 8000);
    assert_eq!(hung.at(0, 3100), 3);
    let cause = hung.ladder.cause().unwrap().to_string();
    assert_eq!(
        cause,
        "I/O stood still for 80% of the last 10 s (ebpf), at or above 80%"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_level_never_lags_a_rise_nor_falls_soon_after_one(
        readings in prop::collection::vec((1..3000u64, 0..11_000u64), 1..60),
    ) {
        let mut volume = Volume::default();
        let (mut now, mut history) = (0, Vec::new());
        for (gap, free) in readings {
            now += gap;
            history.push((now, Volume::default().at(now, free)));
            let level = volume.at(now, free);
            let recent = history.iter().filter(|&&(at, _)| now - at < 5000);
            let called_for = recent.map(|&(_, level)| level).max().unwrap();
            // The margin is narrower than any step, so it can hold one level more at most.
            prop_assert!((called_for..=called_for + 1).contains(&level));
            prop_assert_eq!(volume.ladder.cause().is_some(), level > 0);
        }
    }
}
