//! Builds the programs of the last release from git, for the test of an upgrade.

use crate::host::{self, Run};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::{env, fs};

const LAST_RELEASE: &str = "42b6aff";

/// The directory with that release's `awcd` and `awc`, or `None` if the checkout lacks its commit.
pub(crate) fn programs() -> Result<Option<PathBuf>> {
    let name = format!("release-{LAST_RELEASE}");
    let has_commit = || {
        let mut git = host::command("git");
        git.args(["cat-file", "-e", &format!("{LAST_RELEASE}^{{commit}}")]);
        git.output().is_ok_and(|output| output.status.success())
    };
    match host::cache().join(&name).exists() || has_commit() {
        true => host::cached(&name, build).map(Some),
        false => Ok(None),
    }
}

fn build(into: &Path) -> Result<()> {
    let source = tempfile::tempdir_in(host::cache())?;
    let archive = source.path().join("source.tar");
    host::command("git")
        .args(["archive", LAST_RELEASE, "--output"])
        .arg(&archive)
        .run()?;
    // New mtimes keep Cargo from mistaking its build of another release for a build of this one.
    host::command("tar")
        .args(["--touch", "-xf"])
        .arg(&archive)
        .current_dir(source.path())
        .run()?;

    let xtask = env::current_exe()?;
    let own_target = xtask
        .ancestors()
        .nth(2)
        .context("xtask is not in a target directory")?;
    let target = source.path().join("target");
    host::cargo(&[
        "build",
        "--locked",
        "--workspace",
        "--bin",
        "awcd",
        "--bin",
        "awc",
    ])
    // Building an example gives the dependencies the same features as in a build of the tests.
    .args(["--example", "flood"])
    .current_dir(source.path())
    // This reuses the checkout's dependencies, and leaves the checkout's programs alone.
    .env("CARGO_BUILD_BUILD_DIR", own_target)
    .env("CARGO_TARGET_DIR", &target)
    // The wrapper's path is part of the file names that Cargo gives a workspace's own crates. So
    // this wrapper, which does nothing, keeps the release's crates from overwriting the checkout's.
    .env("RUSTC_WORKSPACE_WRAPPER", "/usr/bin/env")
    .env("CARGO_INCREMENTAL", "0")
    .run()?;
    for name in ["awcd", "awc"] {
        fs::copy(target.join("debug").join(name), into.join(name))
            .with_context(|| format!("copying the released {name}"))?;
    }
    Ok(())
}
