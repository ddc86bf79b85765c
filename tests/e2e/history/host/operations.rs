//! Tests long operations that a client leaves and later waits for, and each way that a wait can
//! end.

use crate::admission::{refused, wait_for_use};
use crate::history::*;
use crate::workspaces::rig::{ALICE, BOB, Rig, read, text};
use awc_tests::{MIB, Sandbox, eventually};
use std::fs;

const FOLLOW: &str = "GET /v1/events/follow HTTP/1.1\r\n\r\n";

/// Starts a checkpoint for alice that pauses until the daemon's fault file is removed, and returns
/// the operation's id.
fn held_checkpoint(rig: &Rig<'_>) -> String {
    fs::write(rig.mount(ALICE, "job").join("notes"), "changed").unwrap();
    fs::write(rig.daemon.fault_file(), "wait read 0").unwrap();
    let started = rig.awc(ALICE, &["checkpoint", "job", "--no-wait"]);
    eventually("it waits", || read(rig.daemon.fault_file()) == "reached");
    started["id"].as_str().unwrap().into()
}

fn wait(rig: &Rig<'_>, uid: u32, id: &str, millis: u32) -> Connection {
    let request = format!("GET /v1/operations/{id}?wait_ms={millis} HTTP/1.1\r\n\r\n");
    Connection::open(&rig.daemon, uid).send(&request)
}

#[test]
fn each_long_operation_leaves_its_result_under_an_id_over_a_restart() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    fs::write(rig.mount(ALICE, "job").join("notes"), "changed").unwrap();
    let saved = rig.awc(ALICE, &["checkpoint", "job"]);
    rig.awc(ALICE, &["prefetch", "base"]);
    let tar = rig.dir_of(ALICE).join("tar");
    rig.awc(ALICE, &["export", "base", "-o", text(&tar)]);
    rig.refused(ALICE, &["checkpoint", "absent"], 1, "absent");
    assert!(rig.daemon.terminate().success());
    rig.daemon.restart();

    let results = events(&rig.daemon, ALICE, "result");
    let actions = column(&results, "action");
    assert_eq!(actions, ["import", "checkpoint", "prefetch", "export"]);
    let ids = column(&results, "operation");
    let picked_up = rig.awc(ALICE, &["wait", ids[1]]);
    assert_eq!(picked_up["payload"], saved);
    let exported = rig.awc(ALICE, &["wait", ids[3]]);
    assert_eq!(exported["done_bytes"], tar.metadata().unwrap().len());
    rig.refused(BOB, &["wait", ids[1]], 1, "no such operation");
    let failed = events(&rig.daemon, ALICE, "error");
    let id = column(&failed, "operation")[0];
    rig.refused(ALICE, &["wait", id], 1, "absent");
}

#[test]
fn the_backlog_and_the_waiters_fill_and_drain_at_a_time_out_a_drop_and_a_result() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let limits =
        "api.max_operations_per_tenant = 4\napi.max_waiters = 3\napi.max_waiters_per_tenant = 2";
    let rig = Rig::start(&sandbox, Daemon::builder().config(limits), "");
    let (daemon, id) = (&rig.daemon, &held_checkpoint(&rig));
    let backlog = |used| wait_for_use(daemon, "api.max_operations_per_tenant", used);
    let waiters = |used| wait_for_use(daemon, "api.max_waiters", used);
    let running = rig.awc(ALICE, &["operations"]);
    assert_eq!(column(items(&running["operations"]), "id"), [id]);
    assert!(items(&rig.awc(BOB, &["operations"])["operations"]).is_empty());
    assert!(daemon.scrape().sum("awc_operation_oldest_age_seconds", &[]) > 0.0);

    assert_eq!(wait(&rig, ALICE, id, 50).reply().body["state"], "running");
    backlog(1);
    waiters(0);

    let [leaver, mut stayer] = [(); 2].map(|()| wait(&rig, ALICE, id, 600_000));
    waiters(2);
    let third = wait(&rig, ALICE, id, 600_000).reply();
    refused(third, 429, "api.max_waiters_per_tenant");
    let follower = Connection::open(daemon, BOB).send(FOLLOW);
    waiters(3);
    let fourth = Connection::open(daemon, BOB).send(FOLLOW).reply();
    refused(fourth, 429, "api.max_waiters");
    let unfinished = "POST /v1/gc HTTP/1.1\r\ncontent-length: 2\r\n\r\n{";
    let slow = Connection::open(daemon, ALICE).send(unfinished);
    backlog(4);
    let fifth = Connection::open(daemon, ALICE).get("/v1/status");
    refused(fifth, 429, "api.max_operations_per_tenant");

    drop((leaver, follower, slow));
    waiters(1);
    backlog(2);
    fs::remove_file(daemon.fault_file()).unwrap();
    let ended = stayer.reply().body;
    assert_eq!(ended["payload"]["snapshot"], rig.log("job")[0], "{ended}");
    waiters(0);
    backlog(0);
    assert_eq!(daemon.scrape().sum("awc_operations_running", &[]), 0.0);
}

#[test]
fn a_stopping_daemon_answers_its_waiters_and_the_next_calls_the_operation_interrupted() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let id = &held_checkpoint(&rig);
    let mut waiter = wait(&rig, ALICE, id, 600_000);
    let mut follow = rig.command(ALICE, &["events", "--follow", "--kind=note"]);
    let mut follower = awc_tests::Process::spawn(follow.stderr(std::process::Stdio::null()));
    wait_for_use(&rig.daemon, "api.max_waiters", 2);

    assert!(rig.daemon.terminate().success());
    assert_eq!(waiter.reply().status, 503);
    assert_eq!(follower.wait().code(), Some(1));
    assert!(!rig.daemon.log().contains("are cut off"));

    fs::remove_file(rig.daemon.fault_file()).unwrap();
    rig.daemon.restart();
    assert_eq!(
        wait(&rig, ALICE, id, 0).reply().body["state"],
        "interrupted"
    );
    wait_for_use(&rig.daemon, "api.max_operations_per_tenant", 0);
}

#[test]
fn followers_that_stop_reading_hold_a_page_each_and_are_let_go() {
    const FOLLOWERS: u32 = 16;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let start = |timeout| {
        let toml = format!("api.write_timeout = \"{timeout}\"");
        let daemon = crate::admission::daemon_with(&toml).start(&sandbox);
        let follow = |_| Connection::open(&daemon, crate::admission::ALICE).send(FOLLOW);
        let followers = Vec::from_iter((0..FOLLOWERS).map(follow));
        wait_for_use(&daemon, "api.max_waiters", FOLLOWERS);
        (daemon, followers)
    };
    let add_mib = |daemon: &Daemon, mib| {
        for _ in 0..mib * 2 {
            add_notes(daemon, "alice", vec![heavy_note(8 << 10); 64]);
        }
    };

    let (daemon, _followers) = start("1h");
    add_mib(&daemon, 8);
    let before = daemon.resident_bytes();
    add_mib(&daemon, 24);
    let growth = daemon.resident_bytes().saturating_sub(before);
    assert!(growth < 12 * MIB, "it grew by {growth} bytes");
    wait_for_use(&daemon, "api.max_waiters", FOLLOWERS);

    let (daemon, _followers) = start("500ms");
    eventually("they are disconnected", || {
        add_mib(&daemon, 1);
        (daemon.scrape()).sum("awc_limit_used", &[("limit", "api.max_waiters")]) == 0.0
    });
}
