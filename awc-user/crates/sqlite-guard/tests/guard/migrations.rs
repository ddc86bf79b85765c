//! Schema versions, and what is recorded when a step fails.

use std::thread;

use assert_matches::assert_matches;
use awc_sqlite_guard::{Database, Error, Migrations};

use crate::{LONG_MS, NO_ROOM, Site, rows};

fn first() -> Migrations {
    Migrations::new().sql("one", "CREATE TABLE u (x); INSERT INTO t VALUES (1)")
}

#[test]
fn each_step_runs_once_when_migrators_race() {
    let site = Site::new();
    let script = "ALTER TABLE u ADD y CHECK (y > 0); INSERT INTO t VALUES (2)";
    let migrations = first().sql("two", script);
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(site.open(LONG_MS).migrate(&migrations).unwrap(), 2));
        }
    });
    assert_eq!(rows(&site.open(LONG_MS)), 2);
}

#[test]
fn a_failed_step_is_undone_and_earlier_ones_stay() {
    let (_site, db) = Site::with_database(LONG_MS);
    let broken = first().sql("two", "INSERT INTO t VALUES (2); nonsense");
    assert!(db.migrate(&broken).is_err());
    assert_eq!((db.migrate(&first()).unwrap(), rows(&db)), (1, 1));
}

#[test]
fn without_room_a_current_schema_passes_and_a_step_is_not_stamped() {
    let site = Site::new();
    site.open(LONG_MS).migrate(&first()).unwrap();
    let db = Database::open(site.path(), &site.policy(NO_ROOM, LONG_MS)).unwrap();
    let outcome = db.migrate(&first().sql("two", ""));
    assert_matches!(outcome, Err(Error::CapacityRefused { .. }));
    assert_eq!(db.migrate(&first()).unwrap(), 1);
}

#[test]
fn a_newer_or_diverged_database_is_refused_by_name() {
    let (_site, db) = Site::with_database(LONG_MS);
    db.migrate(&first().sql("from the future", "")).unwrap();
    let error = db.migrate(&first()).unwrap_err();
    assert_matches!(
        error,
        Error::NewerSchema {
            found: 2,
            supported: 1,
            ..
        }
    );
    assert!(error.to_string().contains("from the future") && error.to_string().contains("data/db"));
    let other = first().sql("two", "").sql("three", "DELETE FROM t");
    let outcome = db.migrate(&other);
    assert_matches!(outcome, Err(Error::DivergedSchema { version: 2, .. }));
    assert_eq!(rows(&db), 1);
}
