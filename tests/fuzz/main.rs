//! Runs the target that `AWC_FUZZ_TARGET` names under libFuzzer. It first writes that target's seeds
//! into the directory `AWC_FUZZ_CORPUS`.
#![no_main]

use awc_snapshot::fuzz::{SnapshotFormats, TarImport};
use awc_user::fuzz::Records;
use std::{env, fs, path::Path, sync::LazyLock};

type Run = Box<dyn Fn(&[u8]) + Send + Sync>;

static TARGET: LazyLock<Run> = LazyLock::new(|| {
    let name = env::var("AWC_FUZZ_TARGET").expect("run this through `cargo xtask fuzz`");
    match &*name {
        "tar" => start(TarImport::seeds, TarImport::run),
        "snapshot" => start(SnapshotFormats::seeds, SnapshotFormats::run),
        "records" => start(Records::seeds, Records::run),
        _ => panic!("AWC_FUZZ_TARGET names no target"),
    }
});

fn start<T: Default + Send + Sync + 'static>(
    seeds: fn(&T) -> Vec<Vec<u8>>,
    run: fn(&T, &[u8]),
) -> Run {
    let corpus = env::var_os("AWC_FUZZ_CORPUS").expect("run this through `cargo xtask fuzz`");
    let target = T::default();
    for (number, seed) in seeds(&target).into_iter().enumerate() {
        let file = Path::new(&corpus).join(format!("seed-{number}"));
        fs::write(file, seed).expect("writing a seed");
    }
    Box::new(move |input| run(&target, input))
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| TARGET(input));
