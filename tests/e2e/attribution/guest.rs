//! Tests the attribution that needs the QEMU guest's kernel: agreement with `io.stat`, stacked
//! devices, and filesystems that are loaded as modules.

use crate::support::{assert_near, cold_read, fresh_scrape, items, mentions};
use awc_tests::{Cgroup, Daemon, Fs, MIB, Sandbox, Volume, eventually, tool};
use std::fs;

#[test]
#[ignore = "needs the QEMU guest"]
fn tenants_agree_with_io_stat_on_disks_partitions_and_device_mapper() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volumes = [
        Volume::builder(Fs::Xfs, 320 * MIB),
        Volume::builder(Fs::Ext4, 96 * MIB).partitioned(),
        Volume::builder(Fs::Ext4, 96 * MIB).partitioned().mapped(),
    ]
    .map(|volume| volume.mount(&sandbox));
    let [cached, direct] = ["cached", "direct"].map(|name| sandbox.cgroup(name));
    let daemon = Daemon::builder()
        .watch(&volumes.each_ref())
        .tenant("cached", &cached)
        .tenant("direct", &direct)
        .start(&sandbox);

    for (volume, layers) in volumes.iter().zip([1, 1, 2]) {
        let devices = daemon.volume(volume.name())["devices"].take();
        assert_eq!(items(&devices).len(), layers, "{devices}");
        assert_eq!(devices[layers - 1], volume.device().name());
        let top = devices[0].as_str().unwrap();
        for (name, cgroup, method, iflag, bytes) in [
            ("cached", &cached, "buffered", "noatime", 12 * MIB),
            ("direct", &direct, "direct", "direct", 8 * MIB),
        ] {
            let file = volume.path().join(name);
            cgroup.run(&mut sandbox.workload(method, &file, bytes));
            cgroup.run(&mut cold_read(volume, &file, iflag));
            let usage = fresh_scrape(&daemon).usage(name, volume);
            for (key, measured) in [("wbytes", usage.written), ("rbytes", usage.read)] {
                let what = format!("{key} of {name} on {devices}");
                assert_near(&what, measured, bytes);
                assert_near(
                    &format!("{what}, by io.stat"),
                    measured,
                    io_stat(cgroup, top, key),
                );
            }
        }
        let labels = [("tenant", "direct"), ("volume", volume.name())];
        assert!(
            daemon
                .scrape()
                .sum("awc_tenant_io_latency_seconds_count", &labels)
                >= 16.0
        );
    }
}

fn io_stat(cgroup: &Cgroup, device: &str, key: &str) -> u64 {
    let number = fs::read_to_string(format!("/sys/block/{device}/dev")).unwrap();
    let stat = cgroup.read("io.stat");
    let line = stat
        .lines()
        .find(|line| line.split(' ').next() == Some(number.trim()));
    let mut fields = line
        .unwrap()
        .split(' ')
        .filter_map(|field| field.split_once('='));
    fields
        .find(|&(name, _)| name == key)
        .unwrap()
        .1
        .parse()
        .unwrap()
}

#[test]
#[ignore = "needs the QEMU guest"]
fn a_filesystem_whose_module_loads_after_the_daemon_is_measured() {
    let Some(sandbox) = Sandbox::alone() else {
        return;
    };
    eventually("XFS is not loaded", || {
        tool("rmmod").arg("xfs").output().unwrap();
        !fs::exists("/sys/module/xfs").unwrap()
    });
    let cgroup = sandbox.cgroup("late");
    let daemon = Daemon::builder().tenant("late", &cgroup).start(&sandbox);
    assert_ne!(daemon.probe("xfs_allocation")["attached"], true);

    let volume = Volume::new(&sandbox, Fs::Xfs, 320 * MIB);
    eventually("its probe is attached", || {
        daemon.probe("xfs_allocation")["attached"] == true
    });
    daemon.wait_for_level(&volume, "NORMAL");
    cgroup.run(&mut sandbox.workload("fallocate", volume.path().join("file"), 16 * MIB));
    let usage = fresh_scrape(&daemon).usage("late", &volume);
    assert_near("allocated", usage.allocated, 16 * MIB);
}

#[test]
#[ignore = "needs the QEMU guest"]
fn btrfs_has_unknown_inodes_and_its_writers_are_charged() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Btrfs, 256 * MIB);
    let cgroup = sandbox.cgroup("writer");
    let daemon = Daemon::builder()
        .ignore_stall()
        .tenant("writer", &cgroup)
        .start(&sandbox);

    let entry = daemon.wait_for_level(&volume, "NORMAL");
    assert!(
        entry["free_inodes"].is_null() && mentions(&entry["notes"], "no inode total"),
        "{entry}"
    );
    assert_eq!(entry["devices"][0], volume.device().name());

    cgroup.run(&mut sandbox.workload("buffered", volume.path().join("file"), 8 * MIB));
    volume.sync();
    let scrape = fresh_scrape(&daemon);
    assert_eq!(
        scrape.value("awc_volume_free_inodes", &[("volume", volume.name())]),
        None
    );
    let usage = scrape.usage("writer", &volume);
    assert_near("written", usage.written, 8 * MIB);
    // The count can exceed 8 MiB, because btrfs's metadata also passes through the page cache.
    assert!(
        (8.0..9.0).contains(&(usage.dirtied / MIB as f64)),
        "{usage:?}"
    );
}
