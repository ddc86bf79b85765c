//! Tests the state database: a newer or damaged file, the size of its write-ahead log, and other
//! programs that open it.

use crate::admission::{
    assert_refusals, begin_reading, compact, daemon_with, hold_lease, limit, refused,
    stop_and_edit_database, wait_for_database,
};
use awc_sqlite_guard::rusqlite;
use awc_tests::{Daemon, Reply, Sandbox, eventually};
use std::fs;

/// Causes two database writes and no WAL checkpoint: the daemon stores an idempotency key, and
/// deletes it when the request turns out to be invalid.
fn write(daemon: &Daemon) -> Reply {
    compact(daemon, "", "key", "not JSON").reply()
}

fn log_bytes(daemon: &Daemon) -> u64 {
    daemon
        .state_dir()
        .join("db/state.db-wal")
        .metadata()
        .unwrap()
        .len()
}

#[test]
fn a_newer_database_stops_the_start_by_name() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut daemon = daemon_with("").start(&sandbox);
    let future =
        "INSERT INTO guard_migrations SELECT max(version) + 1, 'time travel' FROM guard_migrations";
    stop_and_edit_database(&mut daemon, future);
    let state_dir = daemon.state_dir().to_owned();
    drop(daemon);
    let mut daemon = daemon_with("").state_dir(state_dir).spawn(&sandbox);
    assert_eq!(daemon.wait().code(), Some(1));
    for words in ["state.db", "time travel", "upgrade"] {
        assert!(daemon.log().contains(words), "{}", daemon.log());
    }
    assert!(!daemon.socket().exists());
}

#[test]
fn a_damaged_database_is_reported_and_a_removed_one_made_again() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let state_dir = sandbox.new_dir("state");
    fs::create_dir(state_dir.join("db")).unwrap();
    fs::write(state_dir.join("db/state.db"), "x".repeat(4096)).unwrap();
    let daemon = daemon_with("").state_dir(&state_dir).start(&sandbox);
    let database = wait_for_database(&daemon, "unavailable");
    assert!(
        database["error"].to_string().contains("not a database"),
        "{database}"
    );
    for number in ["1", "2"] {
        fs::rename(&state_dir, sandbox.path().join(number)).unwrap();
        eventually("it writes again", || {
            compact(&daemon, "", "key", "{}").reply().status == 200
        });
        assert!(state_dir.join("db/state.db").exists());
    }
}

#[test]
fn the_log_stays_near_its_target() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    const TARGET: u64 = 128 << 10;
    let daemon = daemon_with(&format!(
        "[state]\nwal_target_bytes = {TARGET}\ndisk_guard_deadline_ms = 10000"
    ))
    .start(&sandbox);
    let sizes = (0..200).map(|_| {
        assert_eq!(write(&daemon).status, 422);
        log_bytes(&daemon)
    });
    let largest = sizes.max().unwrap();
    assert!((TARGET / 2..TARGET * 2).contains(&largest), "{largest}");
}

#[test]
fn a_reader_that_never_ends_stops_writes_at_the_logs_limit() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("[state]\nwal_max_bytes = \"128KiB\"\ndisk_guard_deadline_ms = 100")
        .start(&sandbox);
    let mut reader = begin_reading(&daemon);
    // Each request has a new key. If a key's deletion was refused, using that key again needs no
    // write.
    let mut replies =
        (0..100).map(|key| compact(&daemon, "", &key.to_string(), "not JSON").reply());
    refused(
        replies.find(|reply| reply.status != 422).unwrap(),
        429,
        "state.wal_max_bytes",
    );
    assert!(log_bytes(&daemon) < 256 << 10);
    assert_eq!(
        daemon.awc(&["state", "compact", "--checkpoint-only"])["log_emptied"],
        false
    );
    assert_refusals(&daemon, &[("state.wal_max_bytes", 1)]);
    fs::remove_file(daemon.fault_file()).unwrap();
    assert_eq!(reader.reply().status, 422);
    assert_eq!(write(&daemon).status, 422);
}

#[test]
fn a_held_lease_refuses_writes_at_the_deadline_and_delays_nothing_else() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("state.disk_guard_deadline_ms = 100").start(&sandbox);
    let _lease = hold_lease(&daemon);
    refused(
        compact(&daemon, "", "", "{}").reply(),
        429,
        "state.disk_guard_deadline_ms",
    );
    assert_eq!(
        limit(&daemon, "state.disk_guard_deadline_ms")["source"],
        "config"
    );
    assert_refusals(&daemon, &[("state.disk_guard_deadline_ms", 1)]);
}

#[test]
fn the_guards_environment_applies_where_the_config_is_silent() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let start = |toml| {
        let builder = daemon_with(toml).env("AWC_SQLITE_DISK_GUARD_DEADLINE_MS", "150");
        builder.start(&sandbox)
    };
    for (toml, due) in [("", 150), ("state.disk_guard_deadline_ms = 100", 100)] {
        let daemon = start(toml);
        let _lease = hold_lease(&daemon);
        let error = refused(write(&daemon), 429, "state.disk_guard_deadline_ms");
        assert_eq!(error["value"], due, "{error}");
    }
}

#[test]
fn another_program_and_the_daemon_take_turns_with_the_database() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut daemon = daemon_with("state.disk_guard_deadline_ms = 100").start(&sandbox);
    let first = compact(&daemon, "", "key", "{}").reply().body;
    let other = rusqlite::Connection::open(daemon.state_dir().join("db/state.db")).unwrap();
    other.busy_timeout(std::time::Duration::ZERO).unwrap();
    let count = || {
        other.query_row("SELECT count(*) FROM idempotency_keys", [], |row| {
            row.get(0)
        })
    };
    let refusal = count().unwrap_err().sqlite_error_code();
    assert_eq!(refusal, Some(rusqlite::ErrorCode::DatabaseBusy));

    assert!(daemon.terminate().success());
    assert_eq!(count().ok(), Some(1_u32));
    daemon.restart();
    let error = wait_for_database(&daemon, "unavailable")["error"].to_string();
    assert!(error.contains("another program has it open"), "{error}");
    drop(other);
    wait_for_database(&daemon, "ready");
    assert_eq!(compact(&daemon, "", "key", "{}").reply().body, first);
}
