//! Tests the limits on the size, number and age of history records that no other test covers.

use crate::admission::{ALICE, BOB, daemon_with, hold_lease, refused};
use crate::history::*;
use crate::workspaces::rig::{self, ROOT, Rig};
use awc_tests::{Sandbox, eventually};

#[test]
fn the_largest_stream_gives_way_at_the_size_limit_and_a_large_payload_is_left_out() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let limits = "history = { max_bytes = \"64KiB\", max_payload_bytes = \"4KiB\" }";
    let daemon = daemon_with(limits).start(&sandbox);
    add_notes(&daemon, "bob", [heavy_note(5000)]);
    add_notes(&daemon, "alice", vec![heavy_note(4000); 60]);
    eventually("alice's are trimmed", || {
        (2.0..=17.0).contains(&stored(&daemon, "events"))
    });
    assert!(events(&daemon, ALICE, "note").len() <= 16);
    let bobs = &events(&daemon, BOB, "note")[0];
    assert!(bobs["payload"].is_null() && bobs["payload_bytes"].as_u64() > Some(5000));
}

#[test]
fn a_tenant_gets_half_of_the_queue_while_the_disk_takes_nothing_and_loses_no_accepted_note() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let limits = "history.max_queued_bytes = \"64KiB\"\nstate.disk_guard_deadline_ms = 100";
    let daemon = daemon_with(limits).start(&sandbox);
    add_notes(&daemon, "bob", [note("before")]);
    eventually("it is stored", || stored(&daemon, "events") == 1.0);
    let lease = hold_lease(&daemon);
    let notes = json!({"notes": vec![heavy_note(4000); 20]});
    let reply = Connection::open(&daemon, 0).post("/v1/notes?tenant=alice", &notes);
    let error = refused(reply, 429, "history.max_queued_bytes");
    assert_eq!(error["accepted"], 7, "{error}");
    add_notes(&daemon, "bob", [note("during")]);
    drop(lease);
    eventually("all are stored", || stored(&daemon, "events") == 9.0);
    assert_eq!(notes_of(&daemon, BOB), "before during");
}

/// Starts a daemon with `limits`, and makes it record incidents, operations, usage and audit
/// records.
fn busy<'a>(sandbox: &'a Sandbox, limits: &str) -> Rig<'a> {
    let mut rig = Rig::start(sandbox, Daemon::builder().config(limits), "");
    for _ in 0..3 {
        rig.awc(ROOT, &["tenant", "freeze", "alice"]);
        rig.awc(ROOT, &["tenant", "thaw", "alice"]);
        rig.awc(rig::ALICE, &["prefetch", "base"]);
    }
    // A clean stop writes the tenants' usage roll-ups.
    assert!(rig.daemon.terminate().success());
    rig.daemon.restart();
    rig
}

#[test]
fn incidents_operations_roll_ups_and_the_audit_trail_are_bounded_in_number() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let limits =
        "history = { max_incident_messages = 2, max_indexed_operations = 1, max_usage_rows = 1 }
        audit.max_records_per_tenant = 1";
    let rig = busy(&sandbox, limits);
    let actions = events(&rig.daemon, rig::ALICE, "containment");
    assert_eq!(column(&actions, "action"), ["freeze", "thaw"]);
    let results = events(&rig.daemon, rig::ALICE, "result");
    let ids = column(&results, "operation");
    rig.refused(rig::ALICE, &["wait", ids[2]], 1, "no such operation");
    rig.awc(rig::ALICE, &["wait", ids[3]]);
    eventually("one roll-up is left", || {
        stored(&rig.daemon, "usage") == 1.0
    });
    let audit = rig.daemon.awc(&["audit"]);
    let actions = column(items(&audit["records"]), "action");
    assert_eq!(actions, ["import", "thaw", "prefetch"]);
}

#[test]
fn incidents_operations_roll_ups_and_the_audit_trail_expire() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let limits = "history = { incident_retention = \"1s\", operation_retention = \"1s\", usage_retention = \"1s\" }
        audit.retention = \"1s\"";
    let rig = busy(&sandbox, limits);
    assert_eq!(events(&rig.daemon, rig::ALICE, "result").len(), 4);
    for store in ["incidents", "operations", "usage", "audit"] {
        eventually(store, || stored(&rig.daemon, store) == 0.0);
    }
}
