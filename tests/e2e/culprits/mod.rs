//! Tests the promises of `docs/blame.md`: what is said about a culprit and to whom, and hooks.

mod host {
    mod hooks;
    mod incidents;
    mod reports;
}

use awc_tests::{
    Cgroup, Daemon, DaemonBuilder, Fs, MIB, Process, Sandbox, Volume, eventually, tool,
};
use serde_json::Value;

/// A volume with 96 MiB free, on which a shortage begins at 72 MiB.
fn volume(sandbox: &Sandbox) -> Volume {
    let volume = Volume::new(sandbox, Fs::Ext4, 128 * MIB);
    volume.fill_to(96 * MIB);
    volume
}

/// A config that has no table yet.
fn watching(volume: &Volume) -> DaemonBuilder {
    Daemon::builder().watch(&[volume]).ignore_stall()
}

const RESERVE: u64 = 24 * MIB;

/// Appends to `file` from a shell that then stays, with the file open.
fn grow(cgroup: &Cgroup, volume: &Volume, file: &str, mib: u64) -> Process {
    let script = "exec 3>>\"$0\"; chunk=$(printf %1048576s); \
                  for _ in $(seq \"$1\"); do printf %s \"$chunk\" >&3; done; echo; exec sleep 600";
    let mut shell = tool("sh");
    shell.args(["-c", script]).arg(volume.path().join(file));
    shell
        .arg(mib.to_string())
        .stdout(std::process::Stdio::piped());
    let mut process = cgroup.spawn(&mut shell);
    process.first_line();
    process
}

#[track_caller]
fn wait_for_culprit(daemon: &Daemon, volume: &Volume, tenant: &str) -> Value {
    let mut culprit = Value::Null;
    eventually("the culprit is named", || {
        culprit = daemon.volume(volume.name())["culprit"].take();
        culprit["tenant"] == tenant
    });
    culprit
}

/// What a command prints, without its line breaks and alignment.
fn words(daemon: &Daemon, args: &[&str]) -> String {
    let text = awc_tests::run(&mut daemon.client(args));
    Vec::from_iter(text.split_whitespace()).join(" ")
}
