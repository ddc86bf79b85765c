//! Installs SeaweedFS, the tests' S3 server. Debian does not package it, so it comes from
//! conda-forge. On a machine that cannot get it, the tests that need it skip themselves.

use crate::host::{self, Run};
use anyhow::{Context, Result};
use std::fs;

const CACHE_DIR: &str = "seaweedfs";
const PACKAGE: &str = "seaweedfs=4.18";

/// Tells the user how to get the server.
pub(crate) const ADVICE: &str = "To get the S3 server, SeaweedFS 4.18, either put its `weed` \
    program on PATH, or install micromamba, with which xtask fetches SeaweedFS from conda-forge.";

/// Runs `tests` whether or not the server can be installed. If it cannot be, this says so both
/// before and after them, as their output is long.
pub(crate) fn install_if_possible_for(tests: impl FnOnce() -> Result<()>) -> Result<()> {
    if try_install()? {
        return tests();
    }
    let consequence = match std::env::var_os("CI") {
        Some(_) => "They fail, because CI is set.",
        None => "They are skipped, and each prints a line that starts with SKIPPED.",
    };
    let warning = format!(
        "\nwarning: the S3 tests cannot run, because this machine has neither `weed` nor \
         `micromamba`.\n{consequence}\n{ADVICE}\n"
    );
    eprintln!("{warning}");
    let outcome = tests();
    eprintln!("{warning}");
    outcome
}

/// Returns whether the server is available now. A download that fails is an error.
pub(crate) fn try_install() -> Result<bool> {
    if host::has("weed") {
        return Ok(true);
    }
    if !host::has("micromamba") && !host::cache().join(CACHE_DIR).exists() {
        return Ok(false);
    }
    let prefix = host::cached(CACHE_DIR, |dir| {
        // micromamba refuses a directory that exists.
        fs::remove_dir(dir)?;
        host::command("micromamba")
            .args(["create", "--yes", "--quiet", "--override-channels"])
            .args(["-c", "conda-forge", "-p"])
            .arg(dir)
            .arg(PACKAGE)
            .run()
    })?;
    let bin = host::cache().join("bin");
    fs::create_dir_all(&bin)?;
    // `weed` is linked statically, so it needs nothing else from its directory.
    fs::hard_link(prefix.join("bin/weed"), bin.join("weed"))
        .context("linking weed into the tool cache")?;
    Ok(true)
}
