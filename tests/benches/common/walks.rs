//! Unpacks Debian's Linux source, and times commands that walk it.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use awc_tests::{Volume, run, tool};

pub(crate) const STAT: &[&str] = &["find", ".", "-type", "f", "-size", "+1M"];
/// This grep reads nearly every byte, because `-l` stops early only in the few files that match.
pub(crate) const GREP: &[&str] = &["grep", "-rlF", "Linus Torvalds", "."];

pub(crate) fn unpack_linux(volume: &Volume) -> PathBuf {
    let source = "/usr/src/linux-source-6.1.tar.xz";
    run(tool("tar").args(["-xf", source, "-C"]).arg(volume.path()));
    volume.sync();
    volume.path().join("linux-source-6.1")
}

pub(crate) fn walk(words: &[&str], dir: &Path) -> Command {
    let mut command = tool(words[0]);
    command
        .args(&words[1..])
        .current_dir(dir)
        .env("LC_ALL", "C");
    command
}

pub(crate) fn seconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    run(command.stdin(Stdio::null()));
    start.elapsed().as_secs_f64()
}
