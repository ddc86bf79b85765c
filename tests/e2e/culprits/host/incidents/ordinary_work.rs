//! Tests that work which gives back what it writes is left alone on a volume that stays at level 3.

use super::server::{RESERVE, Server, has_stopped, volume_with};
use awc_tests::{Fs, MIB, Sandbox, SteadyWork, eventually, on_each_filesystem};
use std::time::{Duration, Instant};

on_each_filesystem!(
    a_build_is_frozen_only_once_it_keeps_its_temporary_files,
    a_build_a_database_and_log_rotation_are_never_stopped,
);

fn a_build_is_frozen_only_once_it_keeps_its_temporary_files(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, RESERVE - 8 * MIB);
    let cgroup = sandbox.cgroup("build");
    let server = Server::with(sandbox, &volume, RESERVE, |builder| {
        builder.tenant("build", &cgroup).config("freeze = true")
    });
    server.daemon.wait_for_level(&volume, "NEW_MOUNTS_DISABLED");

    // Space is given back in one way before writeback, and in another way after it.
    let tidy = "for n in $(seq 20); do for conv in notrunc fsync; do
            dd if=/dev/zero of=object bs=1M count=8 conv=$conv status=none
            sleep 0.02
            rm object
        done; done";
    let mut build = server.spawn("build", tidy);
    eventually("the build ends", || {
        assert!(!has_stopped(&cgroup), "the build was frozen");
        build.process.exited().is_some()
    });
    assert!(build.process.wait().success());
    for action in ["freeze", "pause"] {
        assert_eq!(server.daemon.containment_actions(action), 0.0, "{action}");
    }

    let untidy = "for n in $(seq 12); do
            dd if=/dev/zero of=object$n bs=1M count=8 status=none
            sleep 0.02
        done
        exec sleep 600";
    let _build = server.spawn("build", untidy);
    assert_eq!(
        server.daemon.wait_until_frozen("build")["reason"],
        "volume_bytes"
    );
}

/// `cargo xtask bench containment steady` runs the same work for ten minutes.
fn a_build_a_database_and_log_rotation_are_never_stopped(sandbox: &Sandbox, fs: Fs) {
    let mut work = SteadyWork::start(sandbox, fs);
    let started = Instant::now();
    eventually("the work has run for long enough", || {
        work.hold_at_level_3();
        started.elapsed() > Duration::from_secs(10) && {
            let report = work.report();
            report.stops > 0.0 || report.has_done_enough()
        }
    });
    let report = work.report();
    assert!(report.is_as_promised(), "{report}");
}
