//! Tests of `awc space`. `du` and `df` are the reference for its figures.

mod deleted;
mod directories;
mod growth;
mod host;

use crate::support::items;
use awc_tests::{Cgroup, Daemon, Fs, MIB, Process, Sandbox, Volume, run, tool};
use serde_json::Value;
use std::path::Path;
use std::process::{Command, Stdio};

const FILESYSTEMS: [Fs; 3] = [Fs::Ext4, Fs::Xfs, Fs::Btrfs];

fn volume(sandbox: &Sandbox, fs: Fs) -> Volume {
    Volume::new(sandbox, fs, 320 * MIB)
}

fn watching(sandbox: &Sandbox, volumes: &[&Volume]) -> Daemon {
    let builder = Daemon::builder().watch(volumes);
    builder.ignore_stall().start(sandbox)
}

fn sh(directory: &Path, script: &str) -> Command {
    let mut sh = tool("sh");
    sh.args(["-ec", script]).current_dir(directory);
    sh
}

/// Runs `script` in `cgroup`, and leaves its process asleep with the descriptors that it opened.
fn holding(cgroup: &Cgroup, directory: &Path, script: &str) -> Process {
    let mut sh = sh(
        directory,
        &format!("{script}; cd /; echo ready; exec sleep 600"),
    );
    let mut process = cgroup.spawn(sh.stdout(Stdio::piped()));
    assert_eq!(process.first_line().trim(), "ready");
    process
}

/// The one volume of `awc space PATH OPTIONS`.
#[track_caller]
fn space_with(daemon: &Daemon, path: &Path, options: &[&str]) -> Value {
    let output = run(daemon.client(&["space", "--json"]).args(options).arg(path));
    let document: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(items(&document["volumes"]).len(), 1, "{document}");
    document["volumes"][0].clone()
}

#[track_caller]
fn space(daemon: &Daemon, path: &Path) -> Value {
    space_with(daemon, path, &["--fresh"])
}

/// The member of one of a volume's lists that has this path.
#[track_caller]
fn entry<'a>(volume: &'a Value, list: &str, path: impl AsRef<Path>) -> &'a Value {
    let path = path.as_ref().to_string_lossy();
    let found = items(&volume[list]).iter().find(|one| one["path"] == *path);
    found.unwrap_or_else(|| panic!("{list} lacks {path}: {volume:#}"))
}

#[track_caller]
fn mebibytes(bytes: &Value) -> i64 {
    let bytes = bytes
        .as_i64()
        .unwrap_or_else(|| panic!("{bytes} is no size"));
    (bytes + (1 << 19)) >> 20
}

/// Fails unless the directory is listed with the bytes and inodes that `du` gives.
#[track_caller]
fn assert_as_du(volume: &Value, path: &Path) {
    let directory = entry(volume, "directories", path);
    for (field, unit) in [("bytes", "-B1"), ("inodes", "--inodes")] {
        let output = run(tool("du").args(["-s", unit]).arg(path));
        let expected: u64 = output.split('\t').next().unwrap().parse().unwrap();
        assert_eq!(directory[field], expected, "{field} of {directory}");
    }
}
