//! `soak`: runs the whole-system test with one seed after another, each in a process of its own.

use crate::debian::{self, Requirement};
use crate::host::{self, Run};
use crate::{s3_server, tasks};
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// The ignored test that runs the seed in `AWC_SOAK_SEED`.
const TEST: &str = "soak::host::the_seed_in_the_environment";
/// The tools, besides SeaweedFS, that a seed calls if its store is a bucket.
const S3_TOOLS: &[Requirement] = &[("curl", "curl"), ("ip", "iproute2"), ("openssl", "openssl")];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long to start new seeds for, such as 90s, 30m or 2h [default: 10m, or one seed with --seed]
    #[arg(long, value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// The first seed, which later ones count up from [default: taken from the clock]
    #[arg(long)]
    seed: Option<u64>,
    /// Go on after a seed fails, and list the failures at the end
    #[arg(long)]
    keep_going: bool,
}

enum Outcome {
    Passed,
    /// The seed's store is a bucket, and there is no S3 server.
    Skipped,
    Failed,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    s3_server::install_if_possible_for(|| run_seeds(options))
}

fn run_seeds(options: &Options) -> Result<()> {
    debian::install(&[tasks::TEST_TOOLS, S3_TOOLS].concat())?;
    let e2e = host::built(&mut tasks::build_tests(), "e2e")?;
    let listed = host::command(&e2e)
        .args(["--list", "--exact", TEST])
        .read()?;
    ensure!(listed.contains(TEST), "there is no test named {TEST}");

    let (first, default_duration) = match options.seed {
        Some(seed) => (seed, Duration::ZERO),
        None => (seed_from_clock()?, Duration::from_mins(10)),
    };
    let deadline = Instant::now() + options.duration.unwrap_or(default_duration);
    let (mut seed, mut passed, mut skipped, mut failed) = (first, 0, 0, Vec::new());
    loop {
        match run_seed(&e2e, seed)? {
            Outcome::Passed => passed += 1,
            Outcome::Skipped => skipped += 1,
            Outcome::Failed => failed.push(seed),
        }
        if Instant::now() >= deadline || !(failed.is_empty() || options.keep_going) {
            break;
        }
        seed = seed.wrapping_add(1);
    }
    eprintln!(
        "Seeds {first} to {seed}: {passed} passed, {skipped} skipped, {} failed",
        failed.len()
    );
    for seed in &failed {
        eprintln!("Replay with: cargo xtask soak --seed {seed}");
    }
    ensure!(failed.is_empty(), "the whole-system test failed");
    Ok(())
}

/// Each second has a hundred seeds, so that runs started at different times do not overlap.
fn seed_from_clock() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs() * 100)
}

/// Runs one seed, and prints its steps and the daemons' logs if it fails.
fn run_seed(e2e: &Path, seed: u64) -> Result<Outcome> {
    let started = Instant::now();
    let output = host::as_root(e2e)
        .args(["--ignored", "--exact", TEST])
        .env("AWC_TEST_PREBUILT", "1")
        .env("AWC_SOAK_SEED", seed.to_string())
        .output()
        .with_context(|| format!("cannot start {} as root", e2e.display()))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        eprint!("{}{stderr}", String::from_utf8_lossy(&output.stdout));
        eprintln!("Seed {seed} FAILED");
        return Ok(Outcome::Failed);
    }
    if let Some((_, reason)) = stderr.split_once(&format!("SKIPPED {TEST}: ")) {
        eprintln!("SKIPPED seed {seed}: {}", reason.trim_end());
        return Ok(Outcome::Skipped);
    }
    eprintln!("Seed {seed} passed in {} s", started.elapsed().as_secs());
    Ok(Outcome::Passed)
}
