//! The soak tests with the fixed seeds that CI runs, and the test through which `cargo xtask soak`
//! runs any other seed.

use super::plan::{ACTIONS, Plan};
use super::world;
use std::env;

const STEPS: usize = 100;
/// One seed for each kind of state volume, in the order of `plan::FILESYSTEMS`.
const SEEDS: [u64; 4] = [260, 153, 374, 375];

#[test]
fn ext4_with_4_kib_blocks_keeps_every_promise() {
    world::run(SEEDS[0], STEPS);
}

#[test]
fn ext4_with_1_kib_blocks_keeps_every_promise() {
    world::run(SEEDS[1], STEPS);
}

#[test]
fn xfs_keeps_every_promise() {
    world::run(SEEDS[2], STEPS);
}

#[test]
fn btrfs_keeps_every_promise() {
    world::run(SEEDS[3], STEPS);
}

#[test]
#[ignore = "`cargo xtask soak` runs it"]
fn the_seed_in_the_environment() {
    let seed = env::var("AWC_SOAK_SEED").expect("AWC_SOAK_SEED must hold the seed to run");
    world::run(seed.parse().expect("AWC_SOAK_SEED must be a number"), STEPS);
}

#[test]
fn a_seed_decides_its_whole_plan() {
    assert_eq!(Plan::new(7, STEPS), Plan::new(7, STEPS));
    assert_ne!(Plan::new(7, STEPS).steps, Plan::new(8, STEPS).steps);
    assert_eq!(Plan::new(7, STEPS).steps[..10], Plan::new(7, 10).steps);
}

/// A change to `plan.rs` changes what every seed does. Choose new `SEEDS` if this test then fails.
#[test]
fn the_fixed_seeds_cover_every_action_and_filesystem() {
    let plans = SEEDS.map(|seed| Plan::new(seed, STEPS));
    assert_eq!(
        plans.each_ref().map(|plan| plan.filesystem),
        super::plan::FILESYSTEMS
    );
    for (action, _) in ACTIONS {
        let mut steps = plans.iter().flat_map(|plan| &plan.steps);
        assert!(
            steps.any(|step| step.action == action),
            "no seed has {action:?}"
        );
    }
}
