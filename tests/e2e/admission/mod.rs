//! Tests the API's admission limits by exceeding each one on a real daemon. The pressure levels are
//! tested in `ladder`.

mod host {
    mod accounting;
    mod connections;
    mod flood;
    mod governor;
    mod idempotency;
    mod listing;
    mod requests;
}

use awc_sqlite_guard::rusqlite;
use awc_tests::{Connection, Daemon, DaemonBuilder, Reply, Sandbox, eventually, eventually_some};
use serde_json::Value;
use std::fs::{self, File};

pub(crate) const ALICE: u32 = 60_001;
pub(crate) const BOB: u32 = 60_002;
const STRANGER: u32 = 60_003;

/// Configures a daemon with `toml` and the tenants alice and bob. Config keys that the caller adds
/// next go into bob's `[[tenants]]` entry.
pub(crate) fn daemon_with(toml: &str) -> DaemonBuilder {
    Daemon::builder()
        .watch(&[])
        .config(toml)
        .config(&format!("[[tenants]]\nname = \"alice\"\nuids = [{ALICE}]"))
        .config(&format!("[[tenants]]\nname = \"bob\"\nuids = [{BOB}]"))
}

fn ask(daemon: &Daemon, uid: u32) -> Connection {
    Connection::open(daemon, uid).send("GET /v1/status HTTP/1.1\r\n\r\n")
}

/// Asks the daemon, as the operator, to compact its database. `key` is the idempotency key, and an
/// empty string sends none.
pub(crate) fn compact(daemon: &Daemon, query: &str, key: &str, body: &str) -> Connection {
    let key = match key {
        "" => String::new(),
        key => format!("idempotency-key: {key}\r\n"),
    };
    Connection::open(daemon, 0).send(&format!(
        "POST /v1/state/compact{query} HTTP/1.1\r\n{key}content-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    ))
}

/// Checks that `reply` is a well-formed refusal that names `limit`, and returns its error object.
#[track_caller]
pub(crate) fn refused(mut reply: Reply, status: u16, limit: &str) -> Value {
    let error = reply.body["error"].take();
    assert_eq!(
        (reply.status, error["limit"].as_str()),
        (status, Some(limit)),
        "{error}"
    );
    let (code, class) = match status {
        429 => ("RESOURCE_EXHAUSTED", "capacity"),
        422 => ("INVALID_ARGUMENT", "structural"),
        _ => ("DEADLINE_EXCEEDED", "other"),
    };
    assert!(error["code"] == code && error["class"] == class, "{error}");
    assert_eq!(reply.headers.contains_key("retry-after"), status == 429);
    assert!(
        error["value"].is_number() && error["observed"].is_number(),
        "{error}"
    );
    let key = error["key"].as_str().unwrap();
    assert!(error["message"].as_str().unwrap().ends_with(key), "{error}");
    error
}

/// Returns the first row of `awc limits` for `key`.
#[track_caller]
pub(crate) fn limit(daemon: &Daemon, key: &str) -> Value {
    let limits = daemon.awc(&["limits"]);
    let mut rows = limits["limits"].as_array().unwrap().iter();
    rows.find(|row| row["key"] == key).unwrap().clone()
}

/// Checks that the daemon has counted exactly the `expected` refusals for each limit, and no
/// others.
#[track_caller]
pub(crate) fn assert_refusals(daemon: &Daemon, expected: &[(&str, u32)]) {
    let scrape = daemon.scrape();
    for sample in scrape.select("awc_refusals_total", &[]) {
        let limit = &sample.labels["limit"];
        let count = expected
            .iter()
            .find(|(key, _)| key == limit)
            .map_or(0, |row| row.1);
        assert_eq!(sample.value, f64::from(count), "{limit}");
    }
    let total: u32 = expected.iter().map(|row| row.1).sum();
    assert_eq!(scrape.sum("awc_refusals_total", &[]), f64::from(total));
}

#[track_caller]
pub(crate) fn wait_for_use(daemon: &Daemon, limit: &str, used: u32) {
    eventually(&format!("{limit} has {used} in use"), || {
        daemon.scrape().value("awc_limit_used", &[("limit", limit)]) == Some(used.into())
    });
}

/// Waits until no request is running or waiting, and the only resource in use is the scrape's own
/// connection. Stored records do not count.
#[track_caller]
fn wait_until_drained(daemon: &Daemon) {
    eventually("every gauge is back at zero", || {
        let scrape = daemon.scrape();
        let used = scrape.select("awc_limit_used", &[]).into_iter();
        let records = ["idempotency", "history.", "audit."];
        let held = used.filter(|sample| {
            !records
                .iter()
                .any(|kind| sample.labels["limit"].contains(kind))
        });
        held.map(|sample| sample.value).sum::<f64>() == 1.0
            && scrape.sum("awc_governor_running", &[]) == 0.0
            && scrape.sum("awc_governor_waiting", &[]) == 0.0
    });
}

#[track_caller]
pub(crate) fn wait_for_database(daemon: &Daemon, state: &str) -> Value {
    eventually_some(&format!("the database is {state}"), || {
        Some(daemon.awc(&["status"])["database"].take())
            .filter(|database| database["state"] == state)
    })
}

/// Takes the SQLite guard's lease on the state volume. The daemon's database writes wait until the
/// returned file is dropped.
pub(crate) fn hold_lease(daemon: &Daemon) -> File {
    let guard = wait_for_database(daemon, "ready")["guard"].take();
    let dir = fs::canonicalize(guard["lock_dir"].as_str().unwrap()).unwrap();
    let lease = File::open(dir.join(format!("volume-{}.lock", guard["device"]))).unwrap();
    lease.lock().unwrap();
    lease
}

/// Runs `sql` on the daemon's database. The daemon is stopped first, because it locks other
/// processes out of the database.
pub(crate) fn stop_and_edit_database(daemon: &mut Daemon, sql: &str) {
    let path = wait_for_database(daemon, "ready")["path"].take();
    assert!(daemon.terminate().success());
    let database = rusqlite::Connection::open(path.as_str().unwrap()).unwrap();
    database.execute_batch(sql).unwrap();
}

/// Starts a request that pauses inside a read of the state database, so that the write-ahead log
/// cannot be emptied. The read ends when the daemon's fault file is removed.
pub(crate) fn begin_reading(daemon: &Daemon) -> Connection {
    wait_for_database(daemon, "ready");
    fs::write(daemon.fault_file(), "wait reading-key 0").unwrap();
    let request = compact(daemon, "", "reader", "not JSON");
    eventually("the read has begun", || {
        fs::read_to_string(daemon.fault_file()).unwrap() == "reached"
    });
    request
}

/// Returns the state of each stored idempotency key, read from a copy of the database and its
/// write-ahead log. Returns `None` if a concurrent write made the copy unreadable.
fn stored_keys(sandbox: &Sandbox, daemon: &Daemon) -> Option<Vec<String>> {
    let copy = sandbox.new_dir("copy");
    for file in ["state.db", "state.db-wal"] {
        fs::copy(daemon.state_dir().join("db").join(file), copy.join(file)).ok()?;
    }
    let database = rusqlite::Connection::open(copy.join("state.db")).ok()?;
    let mut query = database
        .prepare("SELECT state FROM idempotency_keys")
        .ok()?;
    let states = query.query_map([], |row| row.get(0)).ok()?;
    states.collect::<Result<_, _>>().ok()
}

#[track_caller]
fn wait_for_keys(sandbox: &Sandbox, daemon: &Daemon, states: &[&str]) {
    eventually(&format!("the stored keys are {states:?}"), || {
        stored_keys(sandbox, daemon).is_some_and(|stored| stored == states)
    });
}
