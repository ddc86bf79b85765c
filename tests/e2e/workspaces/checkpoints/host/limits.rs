//! Tests the limits that refuse a checkpoint, and that `awc export` can still rescue the work.

use super::{Held, Random};
use crate::workspaces::checkpoints::on_disk;
use crate::workspaces::rig::{ALICE, BOB, ROOT, Rig, text};
use awc_tests::{Daemon, MIB, Process, Sandbox, eventually, run, tool};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use std::fs::{self, File};
use std::process::Stdio;

/// Exports the workspace `job`, and returns the number of entries in the tar.
fn export(rig: &Rig<'_>, uid: u32, args: &[&str]) -> usize {
    let tar = rig.dir_of(uid).join("tar");
    rig.awc(uid, &[&["export", "job", "-o", text(&tar)], args].concat());
    run(tool("tar").arg("-t").stdin(File::open(tar).unwrap()))
        .lines()
        .count()
}

#[test]
fn structural_limits_and_quotas_bind_a_checkpoint_but_not_the_operators_export() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let config = "import = { max_name_bytes = 20, max_depth = 3, max_dir_entries = 10, max_file_bytes = 3000000, max_snapshot_bytes = 5000000, max_objects = 20, max_metadata_bytes = 100000 }
        quota = { max_upload_bytes = 1000000, max_export_bytes = 1000000 }";
    let rig = Rig::start(&sandbox, Daemon::builder().config(config), "");
    for (key, script) in [
        ("max_name_bytes", "touch a-name-of-over-twenty-bytes"),
        ("max_depth", "mkdir -p a/b; mv src a/b"),
        ("max_dir_entries", "touch $(seq 8)"),
        ("max_file_bytes", "truncate -s 4M a"),
        ("max_snapshot_bytes", "truncate -s 2M a b c"),
        (
            "max_objects",
            "mkdir -p a/1 a/2 a/3 a/4; for d in a/*; do touch $d/1 $d/2 $d/3; done",
        ),
        ("max_metadata_bytes", "touch $(seq 500)"),
    ] {
        rig.mount(ALICE, key);
        rig.sh(ALICE, key, script);
        let error = rig.refused(ALICE, &["checkpoint", key], 65, "awc export");
        assert_eq!(error["limit"], format!("import.{key}"));
    }

    let live = rig.mount(ALICE, "job");
    fs::write(live.join("big"), Random(1).bytes(2 * MIB)).unwrap();
    rig.refused(ALICE, &["checkpoint", "job"], 75, "quota.max_upload_bytes");
    // Nest directories deeper than a path can name, and deeper than one descriptor for each would
    // allow.
    let mut directory = File::open(&live).unwrap();
    for _ in 0..2500 {
        mkdirat(&directory, "d", Mode::RWXU).unwrap();
        directory = openat(
            &directory,
            "d",
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .unwrap()
        .into();
    }
    let to_null = ["export", "job", "-o", "/dev/null"];
    rig.refused(ALICE, &to_null, 75, "quota.max_export_bytes");
    rig.refused(
        ALICE,
        &[&to_null[..], &["--ignore-quota"]].concat(),
        1,
        "only the operator",
    );
    assert_eq!(
        export(&rig, ROOT, &["--tenant=alice", "--ignore-quota"]),
        7 + 2500
    );
    assert_eq!(rig.log("job").len(), 1);
}

#[test]
fn on_a_full_volume_a_checkpoint_is_refused_and_export_works() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, builder) = on_disk(&sandbox);
    let rig = Rig::start(&sandbox, builder, "");
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "echo work > new");
    volume.fill_to(0);
    let error = rig.refused(
        ALICE,
        &["checkpoint", "job"],
        75,
        "`awc export job -o FILE`",
    );
    assert_eq!(error["limit"], "pressure.checkpoint_reserve_bytes");
    assert_eq!(export(&rig, ALICE, &[]), 7);
    assert!(rig.has_unsaved("job"));
}

#[test]
fn a_shortage_that_has_passed_does_not_end_a_running_checkpoint() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, builder) = on_disk(&sandbox);
    let rig = Rig::start(
        &sandbox,
        builder.config("pressure.relax_after = \"1h\""),
        "",
    );
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "echo work > new");
    let held = Held::at("read", &rig, "job");
    let free = volume.free_bytes();
    volume.fill_to(MIB);
    let is_high = || rig.daemon.volume(volume.name())["state"] == "EMERGENCY";
    eventually("the level has risen", is_high);
    volume.fill_to(free);
    let receipt = held.finish();
    assert!(is_high() && !rig.has_unsaved("job"));
    rig.awc(ALICE, &["verify", receipt["snapshot"].as_str().unwrap()]);
}

#[test]
fn checkpoints_that_queue_for_one_workspace_keep_nobody_else_out() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    let held = Held::at("read", &rig, "job");
    // If each queued checkpoint held an upload buffer, together they would exceed the governor's
    // memory budget.
    let queued = [(); 16].map(|()| {
        Process::spawn(
            rig.command(ALICE, &["checkpoint", "job"])
                .stdout(Stdio::null()),
        )
    });
    eventually("all of them wait", || {
        let limits = rig.awc(ROOT, &["limits"]);
        let mut limits = limits["limits"].as_array().unwrap().iter();
        limits.any(|limit| limit["key"] == "api.max_waiters" && limit["used"] == queued.len())
    });
    rig.mount(BOB, "job");
    rig.awc(BOB, &["checkpoint", "job"]);
    held.finish();
}
