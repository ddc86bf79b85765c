//! Tests a state volume with no free byte, on each filesystem. The daemon must keep running and
//! restart, every command that frees space or rescues work must succeed, and everything must return
//! to normal once there is space.

use crate::admission::{compact, wait_for_database};
use crate::support::mentions;
use crate::workspaces::rig::{ALICE, ROOT, Rig, read, text};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually, run, tool};
use nix::sys::signal::Signal;
use std::fs::{self, File};
use std::io::{self, Read, Write};

/// Takes every free block, including those that `fallocate` leaves and those that the last step
/// freed.
fn fill(volume: &Volume) {
    let mut rest = File::options()
        .append(true)
        .create(true)
        .open(volume.path().join("rest"))
        .unwrap();
    volume.fill_to(0);
    // Fill repeatedly, because a sync releases space that the filesystem had reserved for delayed
    // writes.
    for _ in 0..3 {
        let error = std::iter::repeat_with(|| rest.write_all(&[1; 1024])).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), io::ErrorKind::StorageFull);
        volume.sync();
    }
}

fn cached_bytes(rig: &Rig) -> u64 {
    let cache = rig.awc(ALICE, &["cache"]);
    let segments = cache["tenants"][0]["segments"].as_object().unwrap();
    segments.values().map(|bytes| bytes.as_u64().unwrap()).sum()
}

/// Checks that the daemon maps no file of its state directory. A write to a shared mapping raises
/// SIGBUS if the volume has no block for it.
fn assert_maps_no_file(daemon: &Daemon) {
    let maps = read(format!("/proc/{}/maps", daemon.id()));
    let is_state = |line: &&str| line.contains(text(daemon.state_dir()));
    assert_eq!(Vec::from_iter(maps.lines().filter(is_state)), [""; 0]);
}

fn check_ways_out(fs: Fs, mib: u64, mkfs_options: &[&str]) {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::builder(fs, mib * MIB)
        .mkfs_options(mkfs_options)
        .mount(&sandbox);
    let config = "cache.min_free_bytes = \"4MiB\"
                  pressure.relax_after = \"0s\"\npressure.poll_interval = \"50ms\"";
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    let mut rig = Rig::start(&sandbox, builder.config(config), "");
    let source = sandbox.new_dir("noise");
    let mut noise = File::open("/dev/urandom").unwrap().take(2 * MIB);
    io::copy(&mut noise, &mut File::create(source.join("noise")).unwrap()).unwrap();
    rig.awc(
        ROOT,
        &["import", text(&source), "--name=pinned", "--tenant=alice"],
    );
    rig.awc(ALICE, &["cache", "pin", "pinned"]);
    for name in ["kept", "discarded", "unchanged"] {
        rig.mount(ALICE, name);
    }
    for name in ["kept", "discarded"] {
        rig.sh(ALICE, name, "echo work > result; sync result");
    }
    let stored = compact(&rig.daemon, "", "before", "{}").reply().body;

    for stop in [None, Some(Signal::SIGKILL), Some(Signal::SIGTERM)] {
        fill(&volume);
        if let Some(signal) = stop {
            rig.daemon.signal(signal);
            rig.daemon.wait();
            fill(&volume);
            rig.daemon.restart();
        }
        wait_for_database(&rig.daemon, "refusing");
        assert_eq!(
            compact(&rig.daemon, "", "before", "{}").reply().body,
            stored
        );
        assert!(mentions(&rig.awc(ROOT, &["audit"]), "discarded"));
        eventually("status shows the emergency", || {
            rig.awc(ROOT, &["status"])["state"] == "EMERGENCY"
        });
    }
    assert_maps_no_file(&rig.daemon);

    let tar = sandbox.path().join("rescued.tar");
    fill(&volume);
    let export = ["export", "kept", "--tenant=alice", "--ignore-quota", "-o"];
    rig.awc(ROOT, &[&export[..], &[text(&tar)]].concat());
    let rescued = run(tool("tar")
        .arg("-xOf")
        .arg(&tar)
        .args(["--wildcards", "*result"]));
    assert_eq!(rescued, "work\n");
    for way_out in [
        &["unmount", "kept"][..],
        &["rm", "unchanged"],
        &["rm", "discarded", "--discard"],
        &["cache", "unpin", "pinned"],
    ] {
        fill(&volume);
        rig.awc(ALICE, way_out);
    }
    eventually("what was pinned is evicted", || cached_bytes(&rig) < MIB);

    for filler in ["filler", "rest"] {
        fs::remove_file(volume.path().join(filler)).unwrap();
    }
    eventually("the level falls", || {
        volume.sync();
        rig.awc(ROOT, &["status"])["state"] == "NORMAL"
    });
    wait_for_database(&rig.daemon, "ready");
    assert_eq!(compact(&rig.daemon, "", "after", "{}").reply().status, 200);
    rig.awc(ALICE, &["mount", "--name=kept"]);
    assert_eq!(rig.sh(ALICE, "kept", "cat result"), "work\n");
    rig.awc(ALICE, &["checkpoint", "kept"]);
    assert_eq!(rig.list(ALICE).len(), 1);
}

#[test]
fn on_ext4() {
    check_ways_out(Fs::Ext4, 64, &[]);
}

#[test]
fn on_ext4_with_small_blocks() {
    check_ways_out(Fs::Ext4, 64, &["-b1024"]);
}

#[test]
fn on_xfs() {
    check_ways_out(Fs::Xfs, 320, &[]);
}

#[test]
fn on_btrfs() {
    check_ways_out(Fs::Btrfs, 256, &[]);
}
