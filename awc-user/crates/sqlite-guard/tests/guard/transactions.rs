//! However a transaction ends, it is all or nothing, and the lease is free afterwards.

use std::{
    fs,
    panic::{self, AssertUnwindSafe},
};

use assert_matches::assert_matches;
use awc_sqlite_guard::{Database, Error, Result};

use crate::{LONG_MS, Site, assert_passes, child, child_argument, insert, rows, with_table};

#[test]
fn a_panic_rolls_back_and_frees_the_lease() {
    for open in [Database::open, Database::open_standalone] {
        let site = Site::new();
        let db = with_table(open(site.path(), &site.policy(0, LONG_MS)));
        let panicked = panic::catch_unwind(AssertUnwindSafe(|| {
            db.write(|tx| {
                let sql = "INSERT INTO t VALUES (1) RETURNING x";
                tx.query_row(sql, [], |_| -> Result<(), _> { panic!("boom") })
            })
        }));
        assert_eq!(panicked.unwrap_err().downcast_ref(), Some(&"boom"));
        db.write(insert).unwrap();
        assert_eq!(rows(&db), 1);
    }
}

#[test]
fn a_leaked_statement_holds_no_lock() {
    let (site, db) = Site::with_database(LONG_MS);
    db.write(|tx| {
        let mut statement = tx.prepare("INSERT INTO t VALUES (1), (2) RETURNING x")?;
        statement.query_row([], |_| Ok(()))?;
        std::mem::forget(statement);
        Ok::<_, Error>(())
    })
    .unwrap();
    let other = site.open(LONG_MS);
    other.write(insert).unwrap();
    db.write(insert).unwrap();
    assert_eq!(rows(&other), 4);
}

#[test]
fn nothing_runs_after_sqlite_rolls_back_by_itself() {
    let (_site, db) = Site::with_database(LONG_MS);
    let outcome = db.write(|tx| {
        let mut early = tx.prepare("INSERT INTO t (rowid) VALUES (?1)")?;
        early.execute([1])?;
        let conflict = "INSERT OR ROLLBACK INTO t (rowid) VALUES (1)";
        assert!(tx.execute(conflict, []).is_err());
        assert_matches!(early.execute([2]), Err(Error::RolledBack));
        let outcome = tx.execute_batch("INSERT INTO t VALUES (3)");
        assert_matches!(outcome, Err(Error::RolledBack));
        Ok(())
    });
    assert_matches!(outcome, Err(Error::RolledBack));
    assert_eq!(rows(&db), 0);
}

#[test]
fn a_failed_commit_is_rolled_back() {
    let (_site, db) = Site::with_database(LONG_MS);
    let schema =
        "CREATE TABLE n (id INTEGER PRIMARY KEY, up REFERENCES n DEFERRABLE INITIALLY DEFERRED)";
    db.execute_script(schema).unwrap();
    let outcome =
        db.write(|tx| insert(tx).and_then(|_| tx.execute("INSERT INTO n VALUES (1, 2)", [])));
    assert!(outcome.unwrap_err().as_sqlite().is_some());
    db.write(insert).unwrap();
    assert_eq!(rows(&db), 1);
}

#[test]
fn savepoints_nest_and_undo_only_themselves() {
    let db = with_table(Database::open_in_memory());
    db.write(|tx| {
        let failed =
            tx.savepoint(|tx| tx.savepoint(insert).and(Err::<(), _>(Error::aborted("no"))));
        assert_matches!(failed, Err(Error::Aborted(_)));
        tx.savepoint(insert)
    })
    .unwrap();
    assert_eq!(rows(&db), 1);
}

#[test]
fn a_reader_keeps_one_snapshot_and_can_stop_a_stream() {
    let (_site, db) = Site::with_database(LONG_MS);
    db.execute_script("INSERT INTO t VALUES (1), (2), (3)")
        .unwrap();
    let mut seen = Vec::new();
    let outcome = db.read(|reader| {
        let absent = reader.query_optional("SELECT 1 FROM t WHERE x = 9", [], |_| Ok(()))?;
        assert_eq!(absent, None);
        db.write(|tx| tx.execute("DELETE FROM t", []))?;
        reader.prepare("SELECT x FROM t")?.for_each([], |row| {
            seen.push(row.get::<_, u8>(0)?);
            if seen.len() == 2 {
                Err(Error::aborted("enough"))
            } else {
                Ok(())
            }
        })
    });
    assert_matches!(outcome, Err(Error::Aborted(_)));
    assert_eq!((seen, rows(&db)), (vec![1, 2], 0));
}

#[test]
fn a_native_full_keeps_its_codes_and_is_logged() {
    let site = Site::new();
    // In a process of its own, because a subscriber is global.
    let Some(log) = child_argument() else {
        assert_passes(child(site.join("log")).spawn().unwrap());
        let log = fs::read_to_string(site.join("log")).unwrap();
        let is_logged = log.contains("SQLITE_FULL") && log.contains("data/db");
        return assert!(is_logged, "{log}");
    };
    let file = fs::File::create(log).unwrap();
    tracing_subscriber::fmt().with_writer(file).init();
    let db = site.open(LONG_MS);
    db.execute_script("PRAGMA max_page_count = 8").unwrap();
    let outcome = db.write(|tx| tx.execute("INSERT INTO t VALUES (zeroblob(100000))", []));
    let error = outcome.unwrap_err();
    assert_matches!(
        error,
        Error::Full {
            primary_code: 13,
            extended_code: 13,
            ..
        }
    );
    assert_eq!(error.code(), "sqlite_full");
    assert_eq!(db.diagnostics().guard.unwrap().refusals, 0);
    db.write(insert).unwrap();
}
