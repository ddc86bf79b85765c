//! Tests how reads, writes to a shared file and journal writes are charged, and that the charges
//! add up to the device's own totals.

use crate::support::{assert_near, cold_read, fresh_scrape, number};
use awc_tests::{BlockStat, Daemon, Fs, MIB, Sandbox, Scrape, Volume, eventually_some, tool};
use std::process::Command;

#[test]
fn tenants_and_the_system_add_up_to_the_device_on_ext4() {
    check_totals(Fs::Ext4);
}

#[test]
fn tenants_and_the_system_add_up_to_the_device_on_xfs() {
    check_totals(Fs::Xfs);
}

fn check_totals(fs: Fs) {
    const HALF: u64 = 8 * MIB;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, fs, 320 * MIB);
    let [first, second, tidy] = ["first", "second", "tidy"].map(|name| sandbox.cgroup(name));
    let daemon = Daemon::builder()
        .watch(&[&volume])
        .tenant("first", &first)
        .tenant("second", &second)
        .tenant("tidy", &tidy)
        .start(&sandbox);
    let ((stat_before, before), file) = (at_rest(&daemon, &volume), volume.path().join("shared"));

    for (cgroup, start) in [(&first, 0), (&second, HALF)] {
        let mut dd = tool("dd");
        dd.args([
            "if=/dev/zero",
            "bs=1M",
            "conv=notrunc",
            "iflag=count_bytes",
            "oflag=seek_bytes",
        ])
        .args([format!("of={}", file.display()), format!("seek={start}")]);
        cgroup.run(dd.arg(format!("count={HALF}")));
    }
    first.run(&mut cold_read(&volume, &file, "noatime"));
    second.run(&mut cold_read(&volume, &file, "direct"));
    let directories = (0..500).map(|number| format!("directory-{number}"));
    tidy.run(
        Command::new("mkdir")
            .args(directories)
            .current_dir(volume.path()),
    );
    volume.sync();

    let (stat, after) = at_rest(&daemon, &volume);
    let usage = |tenant| after.usage(tenant, &volume) - before.usage(tenant, &volume);
    for tenant in ["first", "second"] {
        assert_near(&format!("dirtied by {tenant}"), usage(tenant).dirtied, HALF);
        assert_near(&format!("written by {tenant}"), usage(tenant).written, HALF);
        assert_near(&format!("read by {tenant}"), usage(tenant).read, 2 * HALF);
        let entry = daemon.tenant(tenant);
        assert_eq!(number(&entry["read_bytes"]), usage(tenant).read);
        assert_eq!(number(&entry["written_bytes"]), usage(tenant).written);
        // The kernel may split or merge requests, so only a lower bound on their number is certain.
        let operations = number(&entry["read_ops"]) + number(&entry["write_ops"]);
        let timed = after.sum("awc_tenant_io_latency_seconds_count", &[("tenant", tenant)]);
        assert!(operations >= 3.0 && timed >= 3.0, "{entry}");
    }
    let written = stat.written_bytes - stat_before.written_bytes;
    assert_eq!(usage("tidy").written, 0.0);
    assert!(written > 2 * HALF, "the journal wrote nothing");
    assert_near(
        "written by the system",
        usage("_system").written,
        written - 2 * HALF,
    );

    let grown = |name, labels: &[_]| after.sum(name, labels) - before.sum(name, labels);
    let device = |op| [("device", volume.device().name()), ("op", op)];
    let on_volume = [("volume", volume.name())];
    let read = stat.read_bytes - stat_before.read_bytes;
    for (name, labels, expected) in [
        ("awc_block_io_bytes_total", &device("write")[..], written),
        ("awc_block_io_bytes_total", &device("read"), read),
        (
            "awc_block_io_latency_seconds_count",
            &device("read"),
            stat.reads - stat_before.reads,
        ),
        ("awc_tenant_written_bytes_total", &on_volume, written),
        ("awc_tenant_read_bytes_total", &on_volume, read),
    ] {
        assert_near(&format!("{name} {labels:?}"), grown(name, labels), expected);
    }
}

/// Returns the kernel's counters for the device and a scrape, with no I/O between the two readings.
fn at_rest(daemon: &Daemon, volume: &Volume) -> (BlockStat, Scrape) {
    eventually_some("the device is idle", || {
        let (stat, scrape) = (volume.device().stat(), fresh_scrape(daemon));
        (stat.in_flight == 0 && stat == volume.device().stat()).then_some((stat, scrape))
    })
}
