//! Tests that with no quota configured, a hog at full speed is stopped and its neighbour is not.

use crate::containment::hogs::{Hog, RESERVE, VOLUME, beside_a_victim, mount_for};
use crate::containment::site::Site;
use crate::workspaces::rig::ROOT;
use awc_tests::{Fs, MIB, Sandbox, Volume, eventually};

fn stops(fs: Fs, method: &'static str, count: usize) {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, fs, VOLUME);
    // Leave enough space for the hog to reach full speed. Any more would only slow the test down.
    volume.fill_to(if method == "tiny-files" { 400 } else { 800 } * MIB);
    let site = Site::start(&sandbox, &volume, RESERVE, "", "");
    let tenants = Vec::from_iter((0..count).map(|number| format!("hog{number}")));
    mount_for(&site, &tenants);
    beside_a_victim(&site, || {
        let sync_every = if method == "tiny-files" { 256 } else { 32 };
        let start = |tenant: &String| Hog::start(&site, (ROOT, tenant), method, "out", sync_every);
        let hogs = Vec::from_iter(tenants.iter().map(start));
        for (hog, tenant) in hogs.iter().zip(&tenants) {
            if method == "fallocate" {
                let output = || hog.job.output();
                eventually("it is stopped", || {
                    output().contains("failed ENOSPC") || output().contains("is frozen")
                });
            } else {
                assert_eq!(site.wait_until_frozen(tenant)["reason"], "volume_bytes");
                assert!(!hog.job.output().contains("failed"));
            }
        }
        assert!(hogs.iter().map(|hog| hog.check(&site)).sum::<u64>() >= 256);
        assert!(volume.free_bytes() < 2 * RESERVE, "it was stopped too soon");
    });
}

#[test]
fn buffered() {
    stops(Fs::Ext4, "buffered", 1);
}

#[test]
fn buffered_on_xfs() {
    stops(Fs::Xfs, "buffered", 1);
}

#[test]
fn direct() {
    stops(Fs::Ext4, "direct", 1);
}

#[test]
fn mmap() {
    stops(Fs::Ext4, "mmap", 1);
}

#[test]
fn fallocate() {
    stops(Fs::Ext4, "fallocate", 1);
}

#[test]
fn a_million_tiny_files() {
    stops(Fs::Ext4, "tiny-files", 1);
}

#[test]
fn open_then_unlink() {
    stops(Fs::Ext4, "open-then-unlink", 1);
}

#[test]
fn eight_at_once() {
    stops(Fs::Ext4, "buffered", 8);
}

#[test]
fn empty_files_do_not_use_up_the_inodes() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::builder(Fs::Ext4, 256 * MIB)
        .mkfs_options(&["-N16384"])
        .mount(&sandbox);
    let site = Site::start(&sandbox, &volume, 32 * MIB, "", "");
    mount_for(&site, &["hog".into()]);
    beside_a_victim(&site, || {
        let script = "for n in $(seq 1000000); do : > $n; done";
        let mut awc = site.command(0, &["--tenant=hog", "run", "hog", "sh", "-ec", script]);
        let _hog = awc_tests::Process::spawn(awc.stderr(std::process::Stdio::null()));
        assert_eq!(site.wait_until_frozen("hog")["reason"], "volume_inodes");
    });
}
