//! libFuzzer, running the target of `awc_user::fuzz` that `AWC_FUZZ_TARGET` names. It first writes
//! that target's seeds into the directory `AWC_FUZZ_CORPUS`.
#![no_main]

use awc_user::fuzz::{self, Target};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

static TARGET: LazyLock<Box<dyn Target>> = LazyLock::new(|| {
    let name = env::var("AWC_FUZZ_TARGET").expect("run this through `cargo xtask fuzz`");
    fuzz::target(&name).expect("AWC_FUZZ_TARGET names no target")
});

fn write_seeds() {
    let corpus = env::var_os("AWC_FUZZ_CORPUS").expect("run this through `cargo xtask fuzz`");
    for (number, seed) in TARGET.seeds().into_iter().enumerate() {
        let file = Path::new(&corpus).join(format!("seed-{number}"));
        fs::write(file, seed).expect("writing a seed");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| TARGET.run(input));
