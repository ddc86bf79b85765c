//! Tests that `awc top` and the metrics account for fio in one cgroup, and for tar unpacking the
//! Linux sources in another.

use crate::support::{assert_near, assert_promtool_accepts, fio, fresh_scrape};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Terminal, Volume, run, tool};
use nix::sys::signal::Signal;
use serde_json::Value;
use std::fs;
use std::path::Path;

/// The first 25,000 or so files of the archive. The whole archive takes too long to decompress.
const UNPACKED: [&str; 2] = ["linux-source-6.1/Documentation", "linux-source-6.1/arch"];

#[test]
fn fio_and_an_unpacking_of_linux_show_in_top_and_in_a_scrape() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 1024 * MIB);
    let [database, unpack] =
        ["database.service", "unpack.service"].map(|name| sandbox.cgroup(name));
    let daemon = Daemon::builder()
        .state_dir(volume.path().join("awc"))
        .watch(&[])
        .ignore_stall()
        .start(&sandbox);
    let mut terminals = [(80, 24), (160, 48)]
        .map(|(columns, rows)| Terminal::open(&sandbox, &daemon.client(&["top"]), columns, rows));

    let report = sandbox.path().join("fio.json");
    let mut job = fio(
        &volume.path().join("table.db"),
        "--size=32m --rw=randwrite --bs=64k --direct=1 --rate=8m",
    );
    let mut fio = database.spawn(
        job.arg("--output")
            .arg(&report)
            .stdout(std::process::Stdio::null()),
    );
    let mut tar = tool("tar");
    tar.args(["-xf", "/usr/src/linux-source-6.1.tar.xz", "--occurrence"])
        .args(UNPACKED);
    unpack.run(tar.current_dir(volume.path()));
    volume.sync();

    let unpacked = bytes_in_pages(&volume.path().join("linux-source-6.1"));
    for terminal in &mut terminals {
        let screen = terminal.wait_for("both tenants and fio's file", |screen| {
            let is_near = |shown: Option<f64>, due: f64| {
                shown.is_some_and(|mib| (mib / due - 1.0).abs() < 0.1)
            };
            is_near(mebibytes(screen, "database.service").first().copied(), 8.0)
                && is_near(
                    mebibytes(screen, "unpack.service").last().copied(),
                    (unpacked / MIB) as f64,
                )
                && screen.contains("table.db")
        });
        let latency = format!("Latency, 10 s: {}", volume.device().name());
        for shown in ["host NORMAL", "[NORMAL]", "█", &latency, "p99"] {
            assert!(screen.contains(shown), "no {shown} in\n{screen}");
        }
        terminal.press("q");
        assert_eq!(terminal.exit_status(), 0);
    }

    fio.signal(Signal::SIGINT);
    fio.wait();
    let report = fs::read_to_string(report).unwrap();
    // fio writes a line about the signal before its JSON report.
    let report: Value = serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
    let by_fio = report["jobs"][0]["write"]["io_bytes"].as_u64().unwrap();
    let scrape = fresh_scrape(&daemon);
    let usage = scrape.usage("database.service", &volume);
    assert_near("written by fio", usage.written, by_fio);
    assert_near("written directly by fio", usage.direct, by_fio);
    let labels = [("tenant", "database.service"), ("volume", volume.name())];
    for name in [
        "awc_tenant_write_operations_total",
        "awc_tenant_io_latency_seconds_count",
    ] {
        let own = scrape.sum(name, &labels);
        assert!(
            own >= 0.99 * (by_fio >> 16) as f64,
            "{name}: {own} for {by_fio} bytes"
        );
    }
    let usage = scrape.usage("unpack.service", &volume);
    assert_near("dirtied by tar", usage.dirtied, unpacked);
    assert_near("written by tar", usage.written, unpacked);
    assert_promtool_accepts(&sandbox, &scrape);
    run(&mut daemon.client(&["doctor"]));
}

/// Returns the numbers in MiB on the tenant's row of `awc top`, from left to right.
fn mebibytes(screen: &str, tenant: &str) -> Vec<f64> {
    let row = screen.lines().find(|line| line.starts_with(tenant));
    let words: Vec<_> = row.unwrap_or_default().split_whitespace().collect();
    let figures = words.windows(2).filter(|pair| pair[1] == "MiB");
    figures.filter_map(|pair| pair[0].parse().ok()).collect()
}

fn bytes_in_pages(path: &Path) -> u64 {
    let metadata = path.symlink_metadata().unwrap();
    if metadata.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries
            .map(|entry| bytes_in_pages(&entry.unwrap().path()))
            .sum()
    } else {
        u64::from(metadata.is_file()) * metadata.len().next_multiple_of(4096)
    }
}
