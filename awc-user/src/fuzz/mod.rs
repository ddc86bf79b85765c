//! The `records` target of `cargo xtask fuzz`. The other targets are in `awc_snapshot::fuzz`. Only
//! that command and the unit tests compile this module.
#![allow(clippy::unwrap_used, reason = "a target fails by panicking")]

mod records;
mod scratch_store;

pub use records::Records;
pub(crate) use scratch_store::ScratchStore;

#[test]
fn the_records_target_passes_on_its_seeds() {
    let target = Records::default();
    let seeds = target.seeds();
    assert!(!seeds.is_empty());
    for seed in seeds {
        target.run(&seed);
        for at in (0..seed.len()).step_by(seed.len().div_ceil(5)) {
            let mut changed = seed.clone();
            changed[at] ^= 1;
            target.run(&changed);
        }
    }
}
