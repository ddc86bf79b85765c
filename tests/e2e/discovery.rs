//! Tests that a daemon with no list of volumes follows the mount table. Such a daemon also watches
//! this machine's own disks, which may be at any level.

use crate::support::{assert_near, fresh_scrape};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use nix::mount::{MsFlags, mount, umount};
use std::fs;

#[test]
fn read_only_small_and_passing_volumes_raise_no_false_alarm() {
    const NONE: Option<&str> = None;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let content = sandbox.new_dir("content");
    fs::write(content.join("file"), "text").unwrap();
    let squashfs = Volume::squashfs(&sandbox, &content);
    let boot = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    boot.fill_to(20 * MIB);
    let cgroup = sandbox.cgroup("writer");
    let daemon = Daemon::builder()
        .ignore_stall()
        .tenant("writer", &cgroup)
        .start(&sandbox);
    daemon.wait_for_level(&boot, "NORMAL");
    assert!(daemon.volume(squashfs.name()).is_null());

    // The second volume is likely to reuse the first one's device number, and must not inherit its
    // counts.
    for mib in [2, 3] {
        let passing = Volume::new(&sandbox, Fs::Ext4, 32 * MIB);
        daemon.wait_for_level(&passing, "NORMAL");
        cgroup.run(
            sandbox
                .workload("buffered", passing.path().join("file"), mib * MIB)
                .arg("--sync"),
        );
        eventually("the daemon lets it be unmounted", || {
            umount(passing.path()).is_ok()
        });
        eventually("it is no longer listed", || {
            daemon.volume(passing.name()).is_null()
        });
        assert!(daemon.transitions(&passing).is_empty());
        assert_near(
            "written",
            fresh_scrape(&daemon).usage("writer", &passing).written,
            mib * MIB,
        );
    }
    assert!(daemon.transitions(&boot).is_empty());

    boot.fill_to(0);
    daemon.wait_for_level(&boot, "EMERGENCY");
    mount(
        NONE,
        boot.path(),
        NONE,
        MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY,
        NONE,
    )
    .unwrap();
    eventually("its alarm ends once it is read-only", || {
        let labels = [("volume", boot.name())];
        daemon
            .scrape()
            .value("awc_volume_pressure_state", &labels)
            .is_none()
    });
}
