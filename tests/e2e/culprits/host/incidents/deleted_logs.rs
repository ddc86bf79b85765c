//! Tests that a deleted file is reported for exactly as long as a process holds it open.

use super::server::{NORMAL_FREE, Server, sh, volume_with};
use crate::support::{items, number};
use awc_tests::{Fs, Job, MIB, Sandbox, eventually, eventually_some, on_each_filesystem, run};
use std::fs;

on_each_filesystem!(a_deleted_log_is_shown_with_its_holder_until_it_is_closed);

fn a_deleted_log_is_shown_with_its_holder_until_it_is_closed(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE);
    let write_and_hold = |service: &str, log: &str| {
        let script = format!(
            "yes 'GET / 200' | head -c 40M > {log}; echo last >> {log}; exec tail -n1 -f {log}"
        );
        let (cgroup, mut sh) = (sandbox.cgroup(service), sh(&volume, &script));
        let tail = Job::start(sandbox, cgroup.enter_before_exec(&mut sh));
        tail.wait_for("last");
        fs::remove_file(volume.path().join(log)).unwrap();
        tail
    };
    // The daemon never sees a write to the old log, as if that write were long ago.
    let old = write_and_hold("old.service", "old.log");
    let server = Server::start(sandbox, &volume);
    let new = write_and_hold("new.service", "new.log");

    for (tail, tenant, log) in [
        (&old, "old.service", "old.log"),
        (&new, "new.service", "new.log"),
    ] {
        let held = eventually_some(&format!("awc space shows {log}"), || {
            let space = server.space();
            let mut files = items(&space["deleted_open"]).iter();
            files.find(|file| file["pid"] == tail.process.id()).cloned()
        });
        assert_eq!(held["path"], volume.path().join(log).to_str().unwrap());
        assert_eq!(held["tenant"], tenant);
        assert!(number(&held["bytes"]) >= (40 * MIB) as f64, "{held}");
    }
    let hot_file = || server.daemon.tenant("new.service")["hot_files"][0].take();
    eventually("the hot file is deleted", || hot_file()["deleted"] == true);
    assert_eq!(hot_file()["freed"], false);
    server.wait_for_growth("new.service", "grown_bytes", 39 * MIB);

    drop((old, new));
    eventually("awc space shows no deleted file", || {
        items(&server.space()["deleted_open"]).is_empty()
    });
    eventually("the hot file is freed", || hot_file()["freed"] == true);
    eventually("the log's space is given back to its writer", || {
        number(&server.daemon.tenant("new.service")["grown_bytes"]).abs() < MIB as f64
    });
    let listing = run(&mut server.daemon.client(&["tenants"]));
    assert!(!listing.contains("(deleted)"), "{listing}");
}
