//! Tests that mounts survive restarts when the daemon is a service of a real systemd. That systemd
//! is a user manager in the sandbox's mount namespace and cgroup.

use crate::restarts::work::{CHECKSUMS, Work};
use crate::restarts::{wait_for_cold_reads, with_tiny_cache};
use crate::workspaces::rig::{ALICE, Rig};
use awc_tests::{Sandbox, eventually, run, tool};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use std::fs;
use std::path::Path;
use std::process::Command;

const NONE: Option<&str> = None;
const CGROUPS: &str = "/sys/fs/cgroup";

/// The unit sets `FDSTORE`, which systemd does itself only from version 254. Without that variable,
/// the daemon would also start a holder process.
const UNIT: &str = "[Unit]
DefaultDependencies=no
StartLimitIntervalSec=0
[Service]
Type=notify
WatchdogSec=10
Restart=always
RestartSec=0
KillMode=process
FileDescriptorStoreMax=16
Environment=FDSTORE=16
StandardOutput=inherit
";

/// Hides the host's own systemd, if it has one, and every cgroup hierarchy but v2. Call this before
/// the sandbox makes its first cgroup.
fn isolate(sandbox: &Sandbox) {
    let tmpfs = Some("tmpfs");
    mount(tmpfs, "/run", tmpfs, MsFlags::empty(), NONE).unwrap();
    fs::create_dir_all("/run/systemd/system").unwrap();
    let (unified, parked) = (Path::new(CGROUPS).join("unified"), sandbox.new_dir("v2"));
    if unified.exists() {
        mount(Some(&unified), &parked, NONE, MsFlags::MS_BIND, NONE).unwrap();
        umount2(CGROUPS, MntFlags::MNT_DETACH).unwrap();
        mount(Some(&parked), CGROUPS, NONE, MsFlags::MS_MOVE, NONE).unwrap();
    }
}

fn systemctl(args: &[&str]) -> String {
    let mut systemctl = tool("systemctl");
    systemctl.env_clear().env("XDG_RUNTIME_DIR", "/run");
    run(systemctl.arg("--user").args(args).arg("awcd.service"))
}

fn show(property: &str) -> String {
    systemctl(&["show", "--value", "--property", property])
        .trim()
        .into()
}

#[test]
fn systemd_keeps_the_mounts_and_hears_from_the_daemon() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    isolate(&sandbox);
    let (units, cgroup) = (sandbox.new_dir("units"), sandbox.cgroup("manager"));
    let builder = with_tiny_cache().through(move |awcd| {
        let unit = format!("{UNIT}ExecStart={awcd:?}\n");
        fs::write(units.join("awcd.service"), unit).unwrap();
        let mut manager = Command::new("/lib/systemd/systemd");
        manager.args(["--user", "--unit=awcd.service", "--log-target=console"]);
        manager.env_clear().env("XDG_RUNTIME_DIR", "/run");
        manager.env("HOME", &units).env("SYSTEMD_UNIT_PATH", &units);
        cgroup.enter_before_exec(&mut manager);
        manager
    });
    let mut rig = Rig::start(&sandbox, builder, "");
    let work = Work::start(&rig, &[CHECKSUMS]);
    // systemd holds one descriptor for the I/O counters, and three for the one FUSE connection.
    eventually("all is stored", || show("NFileDescriptorStore") == "4");

    for end in [
        &["restart"][..],
        &["kill", "--signal=KILL"],
        &["kill", "--signal=TERM"],
    ] {
        wait_for_cold_reads(&rig);
        let earlier = show("InvocationID");
        systemctl(end);
        eventually("the next daemon says that it is ready", || {
            show("InvocationID") != earlier && show("SubState") == "running"
        });
        rig.daemon.forget_metrics_address();
        assert_eq!(rig.daemon.holder(), None);
    }
    let fed_at = show("WatchdogTimestampMonotonic");
    let running = show("InvocationID");
    work.finish();
    assert_eq!(show("NFileDescriptorStore"), "4");
    rig.awc(ALICE, &["unmount", "job"]);
    eventually("it is released", || show("NFileDescriptorStore") == "1");
    eventually("the watchdog is fed", || {
        show("WatchdogTimestampMonotonic") != fed_at
    });
    assert_eq!(show("InvocationID"), running);
}
