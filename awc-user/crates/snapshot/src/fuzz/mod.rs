//! The `tar` and `snapshot` targets of `cargo xtask fuzz`. Each has `seeds`, which returns valid
//! inputs to start from, and `run`, which panics unless its input is accepted or cleanly refused.
//!
//! The unit tests run each target on its seeds and on a few variations of them, which keeps the
//! targets working without libFuzzer.
#![allow(clippy::unwrap_used, reason = "a target fails by panicking")]

mod formats;
mod sample_tars;
mod tar_import;

pub use formats::SnapshotFormats;
pub use tar_import::TarImport;

#[cfg(test)]
mod tests {
    use super::*;

    fn run_on_seeds(seeds: Vec<Vec<u8>>, run: impl Fn(&[u8])) {
        assert!(!seeds.is_empty());
        for seed in seeds {
            run(&seed);
            for at in (0..seed.len()).step_by(seed.len().div_ceil(5)) {
                let mut changed = seed.clone();
                changed[at] ^= 1;
                run(&changed);
            }
        }
    }

    #[test]
    fn the_tar_target_passes_on_its_seeds() {
        let target = TarImport::default();
        run_on_seeds(target.seeds(), |input| target.run(input));
    }

    #[test]
    fn the_snapshot_target_passes_on_its_seeds() {
        let target = SnapshotFormats::default();
        run_on_seeds(target.seeds(), |input| target.run(input));
    }
}
