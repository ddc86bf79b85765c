//! Migrations on a caller's own connection.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use assert_matches::assert_matches;
use awc_sqlite_guard::{
    Error, Migrations, Phase,
    rusqlite::{
        Connection, OpenFlags,
        hooks::{AuthAction, AuthContext, Authorization, TransactionOperation},
    },
};

use crate::{LONG_MS, NO_ROOM, SHORT_MS, Site};

fn connect() -> (Site, Connection) {
    let site = Site::new();
    let conn = Connection::open(site.path()).unwrap();
    (site, conn)
}

fn table() -> Migrations {
    Migrations::new().sql("t", "CREATE TABLE t (x)")
}

fn number(conn: &Connection, sql: &str) -> u64 {
    conn.query_row(sql, [], |row| row.get(0)).unwrap()
}

fn tables(conn: &Connection) -> u64 {
    number(conn, "SELECT count(*) FROM sqlite_schema")
}

fn deny(conn: &mut Connection, denied: AuthAction<'static>) {
    let judge = move |context: AuthContext<'_>| {
        if context.action == denied {
            Authorization::Deny
        } else {
            Authorization::Allow
        }
    };
    conn.authorizer(Some(judge)).unwrap();
}

/// A step that writes and fails, after which `conn` interrupts every statement, ROLLBACK included.
fn unrollable(conn: &mut Connection) -> Migrations {
    let broken = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&broken);
    conn.progress_handler(1, Some(move || seen.load(SeqCst)))
        .unwrap();
    Migrations::new().backfill("t", move |tx| {
        tx.execute("CREATE TABLE t (x)", [])?;
        broken.store(true, SeqCst);
        Err(Error::aborted("stop"))
    })
}

#[test]
fn success_leaves_the_connection_as_it_was() {
    let (site, mut conn) = connect();
    conn.execute_batch(
        "PRAGMA busy_timeout = 1234; PRAGMA foreign_keys = OFF; CREATE TEMP TABLE mine (x)",
    )
    .unwrap();
    deny(&mut conn, AuthAction::Delete { table_name: "t" });
    let trigger = "CREATE TRIGGER echo AFTER INSERT ON t BEGIN INSERT INTO t VALUES (2); END; DROP TRIGGER IF EXISTS gone";
    let version = table()
        .sql("trigger", trigger)
        .run_on(&mut conn, &site.policy(0, LONG_MS))
        .unwrap();
    assert_eq!(version, 2);
    assert!(conn.is_autocommit() && conn.execute("DELETE FROM t", []).is_err());
    for (sql, expected) in [
        ("PRAGMA busy_timeout", 1234),
        ("PRAGMA foreign_keys", 0),
        ("PRAGMA query_only", 0),
        ("SELECT journal_mode = 'delete' FROM pragma_journal_mode", 1),
        ("SELECT count(*) FROM mine", 0),
        ("SELECT last_insert_rowid()", 0),
    ] {
        assert_eq!(number(&conn, sql), expected, "{sql}");
    }
}

#[test]
fn the_reserve_the_lease_and_the_rules_apply() {
    let (site, mut conn) = connect();
    let outcome = table().run_on(&mut conn, &site.policy(NO_ROOM, SHORT_MS));
    assert_matches!(outcome, Err(Error::CapacityRefused { .. }));
    let policy = site.policy(0, SHORT_MS);
    for sql in ["COMMIT", "ATTACH ':memory:' AS other"] {
        let batch = Migrations::new().sql("t", format!("CREATE TABLE t (x); {sql}"));
        assert_matches!(batch.run_on(&mut conn, &policy), Err(Error::Forbidden(_)));
        let single = Migrations::new().backfill("t", move |tx| {
            tx.execute(sql, []).and(Err(Error::aborted("ran")))
        });
        assert_matches!(single.run_on(&mut conn, &policy), Err(Error::Forbidden(_)));
    }
    let _lease = policy.lease(site.join("data")).unwrap();
    let error = table().run_on(&mut conn, &policy).unwrap_err();
    assert_eq!(error.phase(), Some(Phase::Lock));
    assert_eq!(tables(&conn), 0);
}

#[test]
fn memory_and_read_only_connections_skip_the_guard() {
    let site = Site::new();
    let applied = Migrations::new().sql("t", "");
    site.open(LONG_MS).migrate(&applied).unwrap();
    let policy = site.policy(NO_ROOM, SHORT_MS);
    let _lease = policy.lease(site.join("data")).unwrap();
    let mut memory = Connection::open_in_memory().unwrap();
    assert_eq!(table().run_on(&mut memory, &policy).unwrap(), 1);
    let mut conn =
        Connection::open_with_flags(site.path(), OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
    assert_eq!(table().run_on(&mut conn, &policy).unwrap(), 1);
    let outcome = table().sql("more", "").run_on(&mut conn, &policy);
    assert_matches!(outcome, Err(Error::ReadOnly));
}

#[test]
fn an_unsuitable_connection_is_refused_untouched() {
    let (site, mut conn) = connect();
    let policy = site.policy(0, LONG_MS);
    conn.execute_batch("BEGIN; CREATE TABLE mine (x)").unwrap();
    let outcome = table().run_on(&mut conn, &policy);
    assert_matches!(outcome, Err(Error::OpenTransaction));
    conn.execute_batch("COMMIT; ATTACH ':memory:' AS other")
        .unwrap();
    assert_matches!(table().run_on(&mut conn, &policy), Err(Error::Forbidden(_)));
    conn.execute_batch("DETACH other").unwrap();
    std::fs::rename(site.path(), site.join("old")).unwrap();
    std::fs::write(site.path(), "").unwrap();
    let error = table().run_on(&mut conn, &policy).unwrap_err();
    assert_eq!(error.phase(), Some(Phase::Identity));
    assert_eq!(tables(&conn), 1);
}

#[test]
fn the_lease_is_held_through_the_rollback_after_a_panic() {
    let (site, mut conn) = connect();
    let held = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&held);
    let policy = site.policy(0, LONG_MS);
    let dir = site.join("data");
    conn.rollback_hook(Some(move || {
        seen.store(policy.lease(&dir).is_err(), SeqCst)
    }))
    .unwrap();
    let migrations = Migrations::new().backfill("t", |tx| {
        panic!("{:?}", tx.execute("CREATE TABLE t (x)", []))
    });
    let policy = site.policy(0, LONG_MS);
    assert!(
        panic::catch_unwind(AssertUnwindSafe(|| migrations.run_on(&mut conn, &policy))).is_err()
    );
    assert!(held.load(SeqCst));
    assert_eq!(table().run_on(&mut conn, &policy).unwrap(), 1);
}

#[test]
fn an_authorizer_that_denies_rollback_is_cleared() {
    let (site, mut conn) = connect();
    let operation = TransactionOperation::Rollback;
    deny(&mut conn, AuthAction::Transaction { operation });
    let migrations = Migrations::new().sql("t", "CREATE TABLE t (x); nonsense");
    let outcome = migrations.run_on(&mut conn, &site.policy(0, LONG_MS));
    assert_matches!(outcome, Err(Error::Sqlite(_)));
    assert!(conn.is_autocommit());
    assert_eq!(tables(&conn), 0);
}

#[test]
fn a_connection_that_cannot_roll_back_is_closed() {
    let (site, mut conn) = connect();
    let policy = site.policy(0, LONG_MS);
    let outcome = unrollable(&mut conn).run_on(&mut conn, &policy);
    assert_matches!(outcome, Err(Error::ConnectionClosed(_)));
    assert!(conn.execute_batch("SELECT 1").is_err());
    let mut reopened = Connection::open(site.path()).unwrap();
    assert_eq!(table().run_on(&mut reopened, &policy).unwrap(), 1);
}

#[test]
fn an_unknown_settlement_leaves_an_inert_connection_and_frees_the_lease() {
    let (site, mut conn) = connect();
    let policy = site.policy(0, LONG_MS);
    std::mem::forget(conn.prepare("SELECT 1").unwrap());
    let outcome = unrollable(&mut conn).run_on(&mut conn, &policy);
    assert_matches!(outcome, Err(Error::WriterSettlementUnknown));
    assert!(conn.execute_batch("CREATE TABLE u (x)").is_err());
    drop(policy.lease(site.join("data")).unwrap());
}
