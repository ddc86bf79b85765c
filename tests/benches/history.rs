//! Measures how fast events go through the socket into SQLite on ext4, and the daemon's disk and memory
//! use after one million and two million events.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

#[path = "common/report.rs"]
mod report;

use std::{fs, time::Instant};

use awc_tests::{Connection, Daemon, Fs, MIB, Sandbox, Volume, eventually};
use report::{percentile, row};
use serde_json::json;

const TENANTS: usize = 10;
const BATCH: usize = 500;
const LEG: usize = 250_000;

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    // The default of 100 trims most events before they are written, so a second run stores them all.
    for (what, kept) in [("100 kept", 100), ("all stored", 100_000_000)] {
        let volume = Volume::new(&sandbox, Fs::Ext4, 1024 * MIB);
        let builder = Daemon::builder().state_dir(volume.path().join("awc"));
        let builder = builder.config(&format!("history.max_messages = {kept}"));
        let daemon = builder.watch(&[]).start(&sandbox);
        let legs = [(); 8].map(|()| (leg(&daemon), on_disk(&daemon), daemon.resident_bytes()));

        let rates = legs.map(|leg| leg.0);
        let [least, median] = [0, 50].map(|percent| percentile(&rates, percent));
        let figures = format!("{median:.0} a second (at least {least:.0})");
        row(
            &format!("events, {what}"),
            &figures,
            "at least 20000",
            median >= 2e4,
        );
        let [one, two] = [legs[3], legs[7]];
        for (what, before, after) in [("disk", one.1, two.1), ("memory", one.2, two.2)] {
            let [before, after] = [before, after].map(|bytes| bytes as f64 / MIB as f64);
            let figures = format!("{before:.1} MiB, then {after:.1} MiB");
            let what = format!("  {what} after one and two million");
            row(&what, &figures, "flat, within 10%", after <= before * 1.1);
        }
    }
}

/// Sends `LEG` events, waits until the last is committed, and returns the events per second.
fn leg(daemon: &Daemon) -> f64 {
    let note = json!({"message": "a step of the job has ended", "payload": {"step": 7}});
    let body = json!({"notes": vec![note; BATCH]});
    let (mut connection, started) = (Connection::open(daemon, 0), Instant::now());
    for batch in 0..LEG / BATCH {
        let reply = connection.post(&format!("/v1/notes?tenant=t{}", batch % TENANTS), &body);
        assert_eq!(reply.status, 200, "{reply:?}");
    }
    let gauge = |name| daemon.scrape().sum(name, &[]);
    eventually("all are committed", || {
        gauge("awc_history_queued_records") == 0.0
    });
    assert_eq!(gauge("awc_history_lost_records_total"), 0.0);
    LEG as f64 / started.elapsed().as_secs_f64()
}

fn on_disk(daemon: &Daemon) -> u64 {
    let files = fs::read_dir(daemon.state_dir().join("history")).unwrap();
    (files.map(|file| file.unwrap().metadata().unwrap().len())).sum()
}
