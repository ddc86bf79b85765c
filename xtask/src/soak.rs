//! `soak`: runs the whole-system test with one seed after another, each in a process of its own.

use crate::debian::{self, Need};
use crate::host::{self, Run};
use crate::tasks;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

/// The ignored test that runs the seed in `AWC_SOAK_SEED`.
const TEST: &str = "soak::host::the_seed_in_the_environment";
/// What the seeds whose store is a bucket call, besides SeaweedFS.
const S3_TOOLS: &[Need] = &[("curl", "curl"), ("ip", "iproute2"), ("openssl", "openssl")];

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

pub(crate) fn run(options: &Options) -> Result<()> {
    tasks::install_seaweedfs()?;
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
    let (mut seed, mut passed, mut failed) = (first, 0, Vec::new());
    loop {
        if passes(&e2e, seed)? {
            passed += 1;
        } else {
            failed.push(seed);
        }
        if Instant::now() >= deadline || !(failed.is_empty() || options.keep_going) {
            break;
        }
        seed = seed.wrapping_add(1);
    }
    eprintln!(
        "Seeds {first} to {seed}: {passed} passed, {} failed",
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
fn passes(e2e: &Path, seed: u64) -> Result<bool> {
    let started = Instant::now();
    let output = host::as_root(e2e)
        .args(["--ignored", "--exact", TEST])
        .env("AWC_TEST_PREBUILT", "1")
        .env("AWC_SOAK_SEED", seed.to_string())
        .output()
        .with_context(|| format!("cannot start {} as root", e2e.display()))?;
    if output.status.success() {
        eprintln!("Seed {seed} passed in {} s", started.elapsed().as_secs());
    } else {
        eprint!("{}", String::from_utf8_lossy(&output.stdout));
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        eprintln!("Seed {seed} FAILED");
    }
    Ok(output.status.success())
}
