//! Tests the promises of `docs/history.md`.

mod host {
    mod audit;
    mod bounds;
    mod incidents;
    mod offboarding;
    mod operations;
    mod streams;
}

use crate::support::{column, items};
use awc_tests::{Connection, Daemon};
use serde_json::{Value, json};

/// Adds notes to a tenant's events, and returns the cursor of the last.
#[track_caller]
fn add_notes(daemon: &Daemon, tenant: &str, notes: impl IntoIterator<Item = Value>) -> String {
    let body = json!({"notes": Vec::from_iter(notes)});
    let reply = Connection::open(daemon, 0).post(&format!("/v1/notes?tenant={tenant}"), &body);
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.body["cursor"].to_string()
}

fn note(message: impl ToString) -> Value {
    json!({"message": message.to_string()})
}

/// A note whose payload holds a text of `bytes` bytes.
fn heavy_note(bytes: usize) -> Value {
    json!({"message": "heavy", "payload": {"text": "x".repeat(bytes)}})
}

/// Returns the events of `kind` that the user `uid` can read.
#[track_caller]
fn events(daemon: &Daemon, uid: u32, kind: &str) -> Vec<Value> {
    items(&daemon.awc_as(uid, &["events", "--kind", kind])["events"]).into()
}

#[track_caller]
fn notes_of(daemon: &Daemon, uid: u32) -> String {
    column(&events(daemon, uid, "note"), "message").join(" ")
}

/// Returns how many records one of the history's stores holds, including any that readers are no
/// longer shown.
fn stored(daemon: &Daemon, store: &str) -> f64 {
    (daemon.scrape()).sum("awc_history_records", &[("store", store)])
}
