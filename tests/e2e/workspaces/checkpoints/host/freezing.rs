//! Tests which processes a checkpoint freezes, for how long, and whether the result is a point in
//! time.

use super::{Held, command_cgroup, is_frozen};
use crate::workspaces::checkpoints::on_disk;
use crate::workspaces::rig::{ALICE, BOB, Rig, error_of, read, text};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually, run, tool};
use std::fs;
use std::os::unix::fs::{FileExt, chown};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

const ONE_SECOND: &str = "checkpoint.freeze_timeout_seconds = 1";

#[test]
fn a_database_that_is_being_written_is_whole_in_every_checkpoint() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (_volume, builder) = on_disk(&sandbox);
    let rig = Rig::start(&sandbox, builder, "");
    for mode in ["wal", "delete"] {
        rig.mount(ALICE, mode);
        let script = format!(
            "sqlite3 db 'pragma journal_mode={mode}; create table t(n integer primary key, v); create index i on t(v)'
             {{ echo 'pragma synchronous=off; pragma cache_size=8; pragma wal_autocheckpoint=50;'
                yes 'begin; insert into t(v) select randomblob(900) from generate_series(1,20); delete from t where n <= (select max(n) - 400 from t); commit;'
             }} | sqlite3 db > /dev/null"
        );
        let (mut writer, _) = rig.start_sh(ALICE, mode, &script);
        let mut newest = Vec::new();
        while newest.len() < 5 {
            let saved = rig.awc(ALICE, &["checkpoint", mode]);
            assert_eq!(saved["point_in_time"], true);
            let query = "pragma integrity_check; select count(*) % 20 from t; select max(n) from t";
            let answer = run(tool("sqlite3").arg(rig.fork(&saved).join("db")).arg(query));
            let last = answer
                .strip_prefix("ok\n0")
                .unwrap_or_else(|| panic!("{answer}"));
            newest.push(last.to_owned());
            newest.dedup();
            assert_eq!(writer.exited(), None);
        }
        command_cgroup(&rig, mode).write("cgroup.kill", "1");
    }
}

#[test]
fn a_freeze_that_cannot_complete_or_that_lasts_times_out_and_thaws() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let slow = Volume::builder(Fs::Ext4, 64 * MIB).slow().mount(&sandbox);
    let rig = Rig::start(&sandbox, Daemon::builder().config(ONE_SECOND), "");
    rig.mount(ALICE, "job");
    chown(slow.path(), Some(ALICE), None).unwrap();
    let target = text(slow.path());
    let script = format!(
        "echo $$; exec dd if=/dev/zero of={target}/file bs=4k count=2 oflag=direct status=none"
    );
    slow.hang();
    let (mut stuck, pid) = rig.start_sh(ALICE, "job", &script);
    eventually("dd waits for the disk", || {
        read(format!("/proc/{}/stat", pid.trim())).contains("(dd) D")
            && slow.device().stat().in_flight > 0
    });
    let error = rig.refused(
        ALICE,
        &["checkpoint", "job"],
        75,
        "(dd) is in a system call",
    );
    assert_eq!(error["limit"], "checkpoint.freeze_timeout_seconds");
    assert!(!is_frozen(&command_cgroup(&rig, "job")));
    slow.set_delay(Duration::ZERO);
    assert!(stuck.wait().success());

    let (_tenant, _) = rig.start_sh(ALICE, "job", "echo; exec sleep 600");
    let (cgroup, held) = (command_cgroup(&rig, "job"), Held::at("frozen", &rig, "job"));
    eventually("the timeout thaws it", || !is_frozen(&cgroup));
    assert_eq!(
        error_of(&held.output())["limit"],
        "checkpoint.freeze_timeout_seconds"
    );
    assert_eq!(rig.log("job").len(), 1);
}

#[test]
fn an_attached_container_is_frozen_and_the_freezes_of_others_are_kept() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::start(&sandbox, Daemon::builder(), "freeze = true");
    let container = rig.cgroup(BOB).child("container");
    let _process = container.spawn(tool("sleep").arg("600"));
    for uid in [ALICE, BOB] {
        rig.mount(uid, "job");
    }
    let (alices, escape) = (
        rig.cgroup(ALICE),
        format!("{}/../../alice", container.name()),
    );
    for (uid, cgroup) in [
        (ALICE, alices.name()),
        (ALICE, container.name()),
        (BOB, alices.name()),
        (BOB, &escape),
    ] {
        rig.refused(uid, &["attach", "job", cgroup], 1, "freeze = true");
    }
    rig.refused(
        BOB,
        &["attach", "job", &format!("{}/absent", container.name())],
        65,
        "name a cgroup that exists",
    );
    rig.awc(BOB, &["attach", "job", &format!("/{}", container.name())]);

    let held = Held::of("bob", "frozen", &rig, "job");
    assert!(container.read("cgroup.events").contains("frozen 1"));
    held.finish();
    assert!(!is_frozen(&container));

    let held = Held::of("bob", "frozen", &rig, "job");
    container.write("cgroup.freeze", "1");
    held.finish();
    assert!(
        is_frozen(&container),
        "frozen by another during the checkpoint"
    );
    rig.awc(BOB, &["checkpoint", "job"]);
    assert!(is_frozen(&container), "frozen by another before it");

    container.write("cgroup.freeze", "0");
    rig.awc(BOB, &["detach", "job", container.name()]);
    assert_eq!(rig.awc(BOB, &["checkpoint", "job"])["frozen_seconds"], 0.0);
}

#[test]
fn commands_run_during_a_checkpoint_and_their_changes_are_in_it() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (_volume, builder) = on_disk(&sandbox);
    let rig = Rig::start(
        &sandbox,
        builder.config("checkpoint.max_concurrent = 1"),
        "",
    );
    rig.mount(ALICE, "job");
    rig.mount(ALICE, "other");
    rig.sh(
        ALICE,
        "job",
        "echo old > same; touch -d @5 same; echo gone > gone",
    );
    let held = Held::at("read", &rig, "job");
    rig.sh(
        ALICE,
        "job",
        "echo new > same; touch -d @5 same; rm gone; mv src lib",
    );
    let error = rig.refused(ALICE, &["checkpoint", "other"], 75, "running checkpoints");
    assert_eq!(error["limit"], "checkpoint.max_concurrent");
    let fork = rig.fork(&held.finish());
    assert_eq!(read(fork.join("same")), "new\n");
    assert!(!fork.join("gone").exists() && fork.join("lib/main.c").exists());
}

#[test]
fn a_writer_that_is_not_frozen_is_reported_and_breaks_nothing() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    let (live, is_done) = (rig.mount(ALICE, "job"), AtomicBool::new(false));
    let big = fs::File::create(live.join("big")).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let started = std::time::Instant::now();
            for round in (0u64..).take_while(|_| {
                !is_done.load(Relaxed) && started.elapsed() < awc_tests::test_timeout()
            }) {
                big.set_len(round % 2 * 2 * MIB).unwrap();
                big.write_all_at(&round.to_le_bytes(), 0).unwrap();
                fs::create_dir_all(live.join("a/b")).unwrap();
                fs::write(live.join("a/b/c"), "c").unwrap();
                fs::remove_dir_all(live.join("a")).unwrap();
            }
        });
        eventually("a checkpoint notices", || {
            let saved = rig.awc(ALICE, &["checkpoint", "job"]);
            rig.awc(ALICE, &["verify", saved["snapshot"].as_str().unwrap()]);
            saved["point_in_time"] == false
        });
        eventually("an export notices", || {
            let output = rig
                .command(ALICE, &["export", "job", "-o", "-"])
                .output()
                .unwrap();
            assert!(output.status.success());
            String::from_utf8_lossy(&output.stderr).contains("not a point in time")
        });
        is_done.store(true, Relaxed);
    });
}

#[test]
fn a_checkpoint_and_containment_do_not_lift_each_others_freeze() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    let (_tenant, _) = rig.start_sh(ALICE, "job", "echo; exec sleep 600");
    let cgroup = command_cgroup(&rig, "job");
    let order = |verb| rig.daemon.awc(&["tenant", verb, "alice"]);

    let held = Held::at("frozen", &rig, "job");
    order("freeze");
    held.finish();
    assert!(is_frozen(&cgroup), "the checkpoint thawed it");

    let held = Held::at("frozen", &rig, "job");
    order("thaw");
    assert!(is_frozen(&cgroup), "containment thawed it");
    assert_eq!(held.finish()["point_in_time"], true);
    assert!(!is_frozen(&cgroup));
}
