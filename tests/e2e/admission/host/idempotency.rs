//! Tests that a request with an idempotency key takes effect once, however often it is sent.

use crate::admission::*;
use awc_tests::Sandbox;

const PATIENT: &str = "state.disk_guard_deadline_ms = 10000";

/// Checks that the request succeeded, and returns whether its reply was replayed from an earlier
/// request.
#[track_caller]
fn is_replay(mut connection: Connection) -> bool {
    let reply = connection.reply();
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.headers.contains_key("idempotency-replayed")
}

#[test]
fn a_retry_returns_the_first_result_also_after_a_restart() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut daemon = daemon_with("").start(&sandbox);
    let junk = "CREATE TABLE junk AS SELECT zeroblob(1000000); DROP TABLE junk";
    stop_and_edit_database(&mut daemon, junk);
    daemon.restart();
    let command = ["state", "compact", "--idempotency-key", "it's; --"];
    let first = daemon.awc(&command);
    let size = |result: &Value, when: &str| result[when].as_u64().unwrap();
    assert!(size(&first, "bytes_before") > 1_000_000 && size(&first, "bytes_after") < 100_000);
    assert_eq!(daemon.awc(&command), first);

    daemon.restart();
    assert_eq!(daemon.awc(&command), first);
    assert_eq!(
        daemon.awc(&[&command[..], &["--tenant", "default"]].concat()),
        first
    );
    assert_ne!(
        daemon.awc(&[&command[..], &["--tenant", "alice"]].concat()),
        first
    );
    assert_ne!(daemon.awc(&command[..2]), first);
    let other = compact(&daemon, "", command[3], r#"{"checkpoint_only": true}"#).reply();
    assert!(other.status == 409 && other.body["error"]["code"] == "CONFLICT");
}

#[test]
fn concurrent_retries_wait_for_the_first_without_a_slot() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with(&format!(
        "{PATIENT}\n[api]\nmax_waiters = 3\nmax_waiters_per_tenant = 2"
    ))
    .start(&sandbox);
    let lease = hold_lease(&daemon);
    let retry = |tenant| compact(&daemon, &format!("?tenant={tenant}"), "key", "{}");
    let firsts = ["alice", "bob"].map(retry);
    wait_for_use(&daemon, "governor.max_concurrency", 2);
    let [leaver, stayer] = ["alice"; 2].map(retry);
    wait_for_use(&daemon, "api.max_waiters", 2);
    refused(retry("alice").reply(), 429, "api.max_waiters_per_tenant");
    let other = retry("bob");
    wait_for_use(&daemon, "api.max_waiters", 3);
    refused(retry("bob").reply(), 429, "api.max_waiters");
    assert_eq!(
        compact(&daemon, "?tenant=bob", "key", "{ }").reply().status,
        409
    );
    assert_eq!(daemon.scrape().sum("awc_governor_running", &[]), 2.0);

    drop((leaver, firsts));
    wait_for_use(&daemon, "api.max_waiters", 2);
    drop(lease);
    assert!(is_replay(stayer) && is_replay(other));
    wait_until_drained(&daemon);
    assert_refusals(
        &daemon,
        &[("api.max_waiters_per_tenant", 1), ("api.max_waiters", 1)],
    );
}

#[test]
fn neither_a_crash_nor_a_failure_wedges_a_key() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut daemon = daemon_with(PATIENT).start(&sandbox);
    let _reader = begin_reading(&daemon);
    let _held_up = compact(&daemon, "", "crash", "{}");
    wait_for_keys(&sandbox, &daemon, &["running"]);
    daemon.restart();
    wait_for_keys(&sandbox, &daemon, &["running"]);

    assert_eq!(compact(&daemon, "", "crash", "{ }").reply().status, 409);
    assert!(!is_replay(compact(&daemon, "", "crash", "{}")));
    assert!(is_replay(compact(&daemon, "", "crash", "{}")));
    assert_eq!(compact(&daemon, "", "typo", "{").reply().status, 422);
    assert!(!is_replay(compact(&daemon, "", "typo", "{}")));
}

#[test]
fn the_number_of_keys_is_bounded() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon =
        daemon_with("[api]\nmax_idempotency_keys = 3\nmax_idempotency_keys_per_tenant = 2")
            .start(&sandbox);
    let send = |tenant, key| compact(&daemon, &format!("?tenant={tenant}"), key, "{}");
    for (tenant, key) in [("alice", "1"), ("alice", "2"), ("bob", "1")] {
        assert!(!is_replay(send(tenant, key)));
    }
    refused(
        send("alice", "3").reply(),
        429,
        "api.max_idempotency_keys_per_tenant",
    );
    refused(send("bob", "2").reply(), 429, "api.max_idempotency_keys");
    assert!(is_replay(send("alice", "1")) && !is_replay(send("alice", "")));
    wait_for_use(&daemon, "api.max_idempotency_keys", 3);
    assert_refusals(
        &daemon,
        &[
            ("api.max_idempotency_keys_per_tenant", 1),
            ("api.max_idempotency_keys", 1),
        ],
    );
}

#[test]
fn an_idle_daemon_deletes_expired_keys() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("api.idempotency_retention = \"3s\"").start(&sandbox);
    assert!(!is_replay(compact(&daemon, "", "key", "{}")));
    wait_for_keys(&sandbox, &daemon, &["done"]);
    wait_for_keys(&sandbox, &daemon, &[]);
    assert!(!is_replay(compact(&daemon, "", "key", "{}")));
}

#[test]
fn a_result_that_cannot_be_stored_is_replayed_and_stored_later() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut daemon = daemon_with("").start(&sandbox);
    let fault = "CREATE TRIGGER fault BEFORE INSERT ON idempotency_keys WHEN new.state = 'done'
                 AND NOT EXISTS (SELECT 1 FROM idempotency_keys WHERE key = 'ends the fault')
                 BEGIN SELECT raise(ABORT, 'no room'); END";
    stop_and_edit_database(&mut daemon, fault);
    daemon.restart();
    assert!(!is_replay(compact(&daemon, "", "key", "{}")));
    assert!(is_replay(compact(&daemon, "", "key", "{}")));
    wait_for_keys(&sandbox, &daemon, &["running"]);
    assert!(!is_replay(compact(&daemon, "", "ends the fault", "{}")));
    wait_for_keys(&sandbox, &daemon, &["done", "done"]);
}
