//! Tests that each way of writing a file is charged to the right tenant. Three tenants write
//! different amounts at once, and all exit before the test starts the writeback from its own
//! cgroup.

use crate::support::fresh_scrape;
use awc_tests::{Cgroup, Daemon, Fs, MIB, Sandbox, Volume, VolumeBuilder, run};
use nix::mount::{MsFlags, mount};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const TENANTS: [(&str, u64); 3] = [("small", 4 * MIB), ("medium", 6 * MIB), ("large", 9 * MIB)];

/// How many times each byte must be counted as dirtied, written, direct and allocated, in that
/// order.
type Charge = [u8; 4];

const CACHED: Charge = [1, 1, 0, 0];
const NOTHING: Charge = [0; 4];

#[test]
fn each_write_path_is_charged_to_its_tenant_on_ext4() {
    check_every_path(Volume::builder(Fs::Ext4, 384 * MIB), CACHED);
}

#[test]
fn each_write_path_is_charged_to_its_tenant_on_xfs() {
    // With reflinks, a copy shares the original's blocks and so is charged nothing.
    let xfs = Volume::builder(Fs::Xfs, 512 * MIB);
    check_every_path(xfs.mkfs_options(&["-mreflink=1"]), NOTHING);
}

mod host {
    use super::*;

    #[test]
    fn copies_are_charged_on_xfs_without_reflinks() {
        let xfs = Volume::builder(Fs::Xfs, 512 * MIB);
        check_every_path(xfs.mkfs_options(&["-mreflink=0"]), CACHED);
    }
}

fn check_every_path(volume: VolumeBuilder, copy: Charge) {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume.mount(&sandbox);
    let lower = volume.path().join("lower");
    fs::create_dir(&lower).unwrap();
    let mut daemon = Daemon::builder().watch(&[&volume]);
    let cgroups = TENANTS.map(|(name, _)| sandbox.cgroup(name));
    for ((name, bytes), cgroup) in TENANTS.iter().zip(&cgroups) {
        run(&mut sandbox.workload("buffered", lower.join(name), *bytes));
        daemon = daemon.tenant(name, cgroup);
    }
    volume.sync();
    let merged = mount_overlay(&sandbox, volume.path());
    let daemon = daemon.start(&sandbox);
    let mut trial = Trial {
        daemon: &daemon,
        volume: &volume,
        cgroups: &cgroups,
        errors: Vec::new(),
    };

    for (method, charge) in [
        ("buffered", CACHED),
        ("mmap", CACHED),
        ("splice", CACHED),
        ("copy-file-range", copy),
        ("direct", [0, 1, 1, 1]),
        ("fallocate", [0, 0, 0, 1]),
        ("write-then-delete", [1, 0, 0, 0]),
    ] {
        trial.check(method, charge, |name, bytes| {
            let file = volume.path().join(format!("{method}-{name}"));
            let mut workload = sandbox.workload(method, file, bytes);
            workload.arg("--from").arg(lower.join(name));
            workload
        });
    }
    trial.check("overlay upper", CACHED, |name, bytes| {
        sandbox.workload("buffered", merged.join(format!("new-{name}")), bytes)
    });
    trial.check("overlay copy-up", copy, |name, _| {
        let mut touch = Command::new("touch");
        touch.arg(merged.join(name));
        touch
    });
    assert!(trial.errors.is_empty(), "{}", trial.errors.join("\n"));
}

fn mount_overlay(sandbox: &Sandbox, root: &Path) -> PathBuf {
    fs::create_dir(root.join("upper")).unwrap();
    fs::create_dir(root.join("work")).unwrap();
    let (merged, root) = (sandbox.new_dir("merged"), root.display());
    let options =
        format!("lowerdir={root}/lower,upperdir={root}/upper,workdir={root}/work,metacopy=off");
    let overlay = Some("overlay");
    mount(overlay, &merged, overlay, MsFlags::empty(), Some(&*options)).unwrap();
    merged
}

struct Trial<'a> {
    daemon: &'a Daemon,
    volume: &'a Volume,
    cgroups: &'a [Cgroup],
    errors: Vec<String>,
}

impl Trial<'_> {
    fn check(&mut self, path: &str, charge: Charge, writer: impl Fn(&str, u64) -> Command) {
        let before = fresh_scrape(self.daemon);
        let writers: Vec<_> = (TENANTS.iter().zip(self.cgroups))
            .map(|(&(name, bytes), cgroup)| cgroup.spawn(&mut writer(name, bytes)))
            .collect();
        for mut writer in writers {
            assert!(writer.wait().success(), "{path}");
        }
        self.volume.sync();
        let after = fresh_scrape(self.daemon);

        for (name, bytes) in TENANTS {
            let used = after.usage(name, self.volume) - before.usage(name, self.volume);
            let measured = [used.dirtied, used.written, used.direct, used.allocated];
            let times = measured.map(|measured| measured / bytes as f64);
            if (times.iter().zip(charge)).any(|(times, due)| (times - f64::from(due)).abs() > 0.01)
            {
                self.errors.push(format!(
                    "{path}: {name} was charged {times:.3?}, not {charge:?}"
                ));
            }
        }
    }
}
