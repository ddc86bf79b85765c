//! The targets of `cargo xtask fuzz`. Only that command and the unit tests compile this module.
//!
//! The unit tests run each target on its seeds and on a few variations of them, which keeps the
//! targets working without libFuzzer.
#![allow(
    clippy::unwrap_used,
    reason = "a target reports a failure by panicking"
)]

mod records;
mod scratch_store;

pub(crate) use scratch_store::ScratchStore;

use awc_snapshot::fuzz::{SnapshotFormats, TarImport};

/// Code that parses untrusted bytes, with the checks of what it makes of them.
pub trait Target: Send + Sync {
    /// Valid inputs for the fuzzer to start from.
    fn seeds(&self) -> Vec<Vec<u8>>;

    /// Panics if the input shows a fault. Returns normally if it is accepted or cleanly refused.
    fn run(&self, input: &[u8]);
}

/// The target that `cargo xtask fuzz` knows by this name.
pub fn target(name: &str) -> Option<Box<dyn Target>> {
    match name {
        "tar" => Some(Box::new(TarImport::new())),
        "snapshot" => Some(Box::new(SnapshotFormats::new())),
        "records" => Some(Box::new(records::Records::new())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_on_seeds(name: &str) {
        let target = target(name).unwrap();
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

    #[test]
    fn the_tar_target_passes_on_its_seeds() {
        run_on_seeds("tar");
    }

    #[test]
    fn the_snapshot_target_passes_on_its_seeds() {
        run_on_seeds("snapshot");
    }

    #[test]
    fn the_records_target_passes_on_its_seeds() {
        run_on_seeds("records");
    }
}
