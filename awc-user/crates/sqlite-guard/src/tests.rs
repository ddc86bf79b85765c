//! Tests that must reach inside: to stand in for the probe, to watch the queue, or to break a
//! pooled connection. Everything else is in `tests/`.

use std::{
    cell::RefCell,
    fs, io,
    sync::{Arc, Mutex},
    thread,
};

use rusqlite::{
    Connection,
    hooks::{AuthAction, AuthContext, Authorization, TransactionOperation},
    limits::Limit,
};
use tempfile::TempDir;

use crate::{
    Backfill, Database, Environment, Error, Migrations, Phase, Policy, Result, Settings, Space,
    Transaction,
};

type Probe = Box<dyn FnMut(Space) -> io::Result<Space>>;

thread_local! {
    static PROBE: RefCell<Option<Probe>> = const { RefCell::new(None) };
}

pub(crate) fn intercept_probe(real: io::Result<Space>) -> io::Result<Space> {
    PROBE.with_borrow_mut(|probe| match probe {
        Some(probe) => probe(real?),
        None => real,
    })
}

fn on_probe(probe: impl FnMut(Space) -> io::Result<Space> + 'static) {
    PROBE.set(Some(Box::new(probe)));
}

fn pretend_free(available_bytes: u64) {
    on_probe(move |space| {
        Ok(Space {
            available_bytes,
            ..space
        })
    });
}

fn open(reserve: u64) -> (TempDir, Policy, Database) {
    let dir = TempDir::new().unwrap();
    let settings = Settings::new()
        .disk_reserve_bytes(reserve)
        .disk_guard_deadline_ms(10_000);
    let settings = settings.lock_dir(dir.path().join("locks"));
    let policy = settings.resolve_in(&Environment::default()).unwrap();
    fs::create_dir(dir.path().join("data")).unwrap();
    pretend_free(u64::MAX);
    let db = Database::open(dir.path().join("data/db"), &policy).unwrap();
    db.execute_script("CREATE TABLE t (x)").unwrap();
    (dir, policy, db)
}

fn insert(tx: &Transaction<'_>) -> Result<usize> {
    tx.execute("INSERT INTO t VALUES (1)", [])
}

fn rows(db: &Database) -> u64 {
    db.read(|r| r.query_row("SELECT count(*) FROM t", [], |row| row.get(0)))
        .unwrap()
}

/// Makes every later statement on the connection too long to prepare, ROLLBACK included.
fn break_rollback(tx: &Transaction<'_>) -> Result<()> {
    insert(tx)?;
    tx.session()
        .conn
        .set_limit(Limit::SQLITE_LIMIT_SQL_LENGTH, 1)?;
    Err(Error::aborted("stop"))
}

#[test]
fn the_sample_is_taken_under_the_lease_and_the_write_lock() {
    let (dir, policy, db) = open(0);
    let other = Connection::open(dir.path().join("data/db")).unwrap();
    other.busy_timeout(std::time::Duration::ZERO).unwrap();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (path, log) = (dir.path().to_owned(), Arc::clone(&seen));
    on_probe(move |space| {
        assert_eq!(policy.lease(&path).unwrap_err().phase(), Some(Phase::Lock));
        assert!(other.execute_batch("BEGIN IMMEDIATE").is_err());
        log.lock().unwrap().push("sample");
        Ok(space)
    });
    db.write(|tx| insert(tx).inspect(|_| seen.lock().unwrap().push("write")))
        .unwrap();
    assert_eq!(*seen.lock().unwrap(), ["sample", "write"]);
}

#[test]
fn a_write_needs_more_than_the_reserve() {
    let (_dir, _, db) = open(1000);
    pretend_free(1001);
    db.write(insert).unwrap();
    pretend_free(1000);
    assert!(matches!(
        db.write(insert),
        Err(Error::CapacityRefused {
            available_bytes: 1000,
            reserve_bytes: 1000,
            headroom_bytes: 0
        })
    ));
}

#[test]
fn a_zero_reserve_keeps_the_probe_and_vacuums_headroom() {
    let (dir, _, db) = open(0);
    pretend_free(0);
    db.write(insert).unwrap();
    let size = |name| fs::metadata(dir.path().join(name)).unwrap().len();
    let needed = size("data/db") + size("data/db-wal");
    pretend_free(needed);
    assert!(
        matches!(db.vacuum(), Err(Error::CapacityRefused { headroom_bytes, .. }) if headroom_bytes == needed)
    );
    pretend_free(needed + 1);
    db.vacuum().unwrap();

    on_probe(|_| Err(io::Error::other("no answer")));
    let error = db.write(insert).unwrap_err();
    assert_eq!(error.phase(), Some(Phase::Probe));
    assert!(!error.is_retryable());
    let report = db.diagnostics().guard.unwrap();
    assert!(!report.has_room && report.probe.unwrap_err().to_string().contains("no answer"));
    assert_eq!(rows(&db), 1);
}

#[test]
fn vacuum_is_refused_when_reserve_plus_headroom_overflows() {
    let (_dir, _, db) = open(u64::MAX - 1);
    db.write(insert).unwrap();
    assert!(matches!(
        db.vacuum(),
        Err(Error::CapacityRefused {
            available_bytes: u64::MAX,
            ..
        })
    ));
}

#[test]
fn a_directory_replaced_during_the_probe_voids_the_sample() {
    let (dir, _, db) = open(0);
    let path = dir.path().to_owned();
    on_probe(move |space| {
        fs::rename(path.join("data"), path.join("old"))?;
        fs::create_dir(path.join("data")).map(|()| space)
    });
    assert_eq!(db.write(insert).unwrap_err().phase(), Some(Phase::Identity));
}

#[test]
fn a_backfill_refused_midway_is_not_stamped_and_resumes() {
    let (_dir, _, db) = open(1000);
    let migrations = Migrations::new().backfill("fill", |tx| {
        insert(tx)?;
        pretend_free(0);
        Ok(if tx.last_insert_rowid() == 2 {
            Backfill::Done
        } else {
            Backfill::More
        })
    });
    let migrated = db.migrate(&migrations);
    assert!(matches!(migrated, Err(Error::CapacityRefused { .. })));
    assert_eq!((rows(&db), db.migrate(&Migrations::new()).unwrap()), (1, 0));
    pretend_free(u64::MAX);
    assert_eq!((db.migrate(&migrations).unwrap(), rows(&db)), (1, 2));
}

#[test]
fn a_batch_stops_where_the_reserve_is_reached() {
    let (_dir, _, db) = open(0);
    let writer = db.writer().unwrap();
    let (release, held) = std::sync::mpsc::channel();
    let first = writer.submit(move |_| held.recv().map_err(Error::aborted));
    let first = first.unwrap();
    let last_in =
        writer.submit(|tx| insert(tx).inspect(|_| on_probe(|_| Err(io::Error::other("gone")))));
    let first_out = writer.submit(insert);
    release.send(()).unwrap();
    first.wait().unwrap();
    last_in.unwrap().wait().unwrap();
    let error = first_out.unwrap().wait().unwrap_err();
    assert_eq!(error.phase(), Some(Phase::Probe));
    assert_eq!(rows(&db), 1);
}

#[test]
fn waiters_are_served_in_arrival_order() {
    let (dir, policy, _db) = open(0);
    let order = Mutex::new(Vec::new());
    let take = |place| {
        let _lease = policy.lease(dir.path()).unwrap();
        order.lock().unwrap().push(place);
    };
    thread::scope(|scope| {
        let lease = policy.lease(dir.path()).unwrap();
        for place in 0..8 {
            scope.spawn(move || take(place));
            while lease.waiting() <= place {
                thread::yield_now();
            }
        }
        // The thread that lets go is already running, and must still go to the back.
        drop(lease);
        take(8);
    });
    assert_eq!(order.into_inner().unwrap(), Vec::from_iter(0..=8));
}

#[test]
fn a_connection_whose_authorizer_had_to_be_cleared_is_replaced() {
    let (_dir, _, db) = open(0);
    let mut session = db.pool.connect_writer().unwrap();
    let no_rollback = |context: AuthContext<'_>| match context.action {
        AuthAction::Transaction {
            operation: TransactionOperation::Rollback,
        } => Authorization::Deny,
        _ => Authorization::Allow,
    };
    session.conn.authorizer(Some(no_rollback)).unwrap();
    db.pool.keep_writer(session);
    let outcome = db.write(|tx| insert(tx).and(Err::<(), _>(Error::aborted("stop"))));
    assert!(matches!(outcome, Err(Error::Aborted(_))));
    let outcome = db.write(|tx| tx.execute("COMMIT", []));
    assert!(matches!(outcome, Err(Error::Forbidden(_))));
    assert_eq!(rows(&db), 0);
}

#[test]
fn a_connection_that_cannot_roll_back_is_closed_and_replaced() {
    let (_dir, _, db) = open(0);
    assert!(matches!(db.write(break_rollback), Err(Error::Aborted(_))));
    db.write(insert).unwrap();
    assert_eq!(rows(&db), 1);
}

#[test]
fn a_connection_that_cannot_close_either_retires_the_pool() {
    let (dir, policy, db) = open(0);
    let outcome = db.write(|tx| {
        std::mem::forget(tx.prepare("SELECT 1")?);
        break_rollback(tx)
    });
    assert!(matches!(outcome, Err(Error::WriterSettlementUnknown)));
    let _released = policy.lease(dir.path()).unwrap();
    let outcome = db.write(insert);
    assert!(matches!(outcome, Err(Error::WriterSettlementUnknown)));
    let outcome = db.execute_script("DROP TABLE t");
    assert!(matches!(outcome, Err(Error::WriterSettlementUnknown)));
    assert!(db.diagnostics().retired);
    assert_eq!(rows(&db), 0);
}

#[test]
fn a_savepoint_that_cannot_be_undone_stops_the_commit() {
    let (_dir, _, db) = open(0);
    let outcome = db.write(|tx| {
        assert!(tx.savepoint(break_rollback).is_err());
        let conn = &tx.session().conn;
        Ok(conn.set_limit(Limit::SQLITE_LIMIT_SQL_LENGTH, 1000)?)
    });
    assert!(matches!(outcome, Err(Error::RolledBack)));
    db.write(insert).unwrap();
    assert_eq!(rows(&db), 1);
}
