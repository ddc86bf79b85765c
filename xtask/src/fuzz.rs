//! `fuzz`: runs the targets of `awc_snapshot::fuzz` and `awc_user::fuzz` under libFuzzer, on stable
//! Rust.

use crate::debian;
use crate::host::{self, Run};
use anyhow::{Context, Result};
use clap::ValueEnum;
use std::fs;
use std::path::{self, Path, PathBuf};
use std::process::Command;

/// An input that needs more memory or time than this is reported as a failure.
const MEMORY_LIMIT: &str = "-rss_limit_mb=1024";
const TIME_LIMIT: &str = "-timeout=120";

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// The tar reader, and the import and export of what it accepts
    Tar,
    /// Manifests, metadata pages, blocks and prefetch profiles
    Snapshot,
    /// The store's small objects, an upper's inventory and a workspace's records
    Records,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only this target
    target: Option<Target>,
    /// How long to run each target
    #[arg(long, default_value = "10m")]
    duration: humantime::Duration,
    /// Run the target once on this input, which an earlier run saved
    #[arg(long, value_name = "FILE", requires = "target")]
    replay: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    debian::install(&[("c++", "g++")])?;
    let program = host::built(&mut cargo("build"), "fuzz")?;
    let all = Target::value_variants().to_vec();
    for target in options.target.map_or(all, |one| vec![one]) {
        run_target(&program, target, options)?;
    }
    Ok(())
}

/// Checks that the fuzzer compiles.
pub(crate) fn check() -> Result<()> {
    // A check links nothing. Given a library of any name, libfuzzer-sys does not compile its own.
    cargo("check")
        .env("CUSTOM_LIBFUZZER_PATH", "/absent/libfuzzer.a")
        .run()
}

fn cargo(subcommand: &str) -> Command {
    let mut cargo = host::cargo(&[subcommand, "--workspace", "--test", "fuzz"]);
    cargo.args(["--features", "awc-fuzz/libfuzzer"]).env(
        "RUSTC_WORKSPACE_WRAPPER",
        host::workspace().join("tests/fuzz/rustc-wrapper"),
    );
    cargo
}

fn run_target(program: &Path, target: Target, options: &Options) -> Result<()> {
    let value = target.to_possible_value().context("a target has no name")?;
    let name = value.get_name();
    let dir = host::workspace().join("target/fuzz").join(name);
    let corpus = dir.join("corpus");
    fs::create_dir_all(&corpus).with_context(|| format!("creating {}", corpus.display()))?;
    // The records target syncs the objects of its store, which is fast only in memory.
    let scratch = tempfile::tempdir_in("/dev/shm").context("making a directory in /dev/shm")?;

    let mut fuzzer = host::command(program);
    fuzzer
        .env("AWC_FUZZ_TARGET", name)
        .env("AWC_FUZZ_CORPUS", &corpus)
        .env("TMPDIR", scratch.path())
        .args([MEMORY_LIMIT, TIME_LIMIT])
        .args(["-max_len=16384", "-print_final_stats=1"])
        .arg(format!("-artifact_prefix={}/", dir.display()));
    // libFuzzer takes zero to mean no limit.
    let seconds = options.duration.as_secs().max(1);
    match &options.replay {
        Some(input) => fuzzer.arg(path::absolute(input)?),
        None => fuzzer
            .arg(format!("-max_total_time={seconds}"))
            .arg(&corpus),
    };
    fuzzer.run().with_context(|| {
        format!(
            "the target {name} failed; give the input that it saved in {} to `cargo xtask fuzz {name} --replay`",
            dir.display()
        )
    })
}
