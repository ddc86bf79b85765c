//! With the reserve exhausted, every way of writing is refused and everything else works.

use std::{fs, os::unix::fs::MetadataExt};

use assert_matches::assert_matches;
use awc_sqlite_guard::{
    CheckpointMode, Database, Error, JournalMode, Migrations, Options, Phase, Source,
};

use crate::{LONG_MS, NO_ROOM, SHORT_MS, Site, insert, number, rows, with_table};

#[test]
fn every_way_of_writing_is_refused() {
    let site = Site::new();
    site.open(LONG_MS).write(insert).unwrap();
    let before = fs::read(site.path()).unwrap();
    for open in [Database::open, Database::open_standalone] {
        let db = open(site.path(), &site.policy(NO_ROOM, LONG_MS)).unwrap();
        let ran = |_: &_| -> Result<(), Error> { panic!("the body ran") };
        for outcome in [
            db.write(|tx| ran(&tx.last_insert_rowid())),
            db.execute_script("CREATE TABLE u (x)"),
            db.migrate(&Migrations::new().sql("u", "CREATE TABLE u (x)"))
                .map(drop),
            db.vacuum(),
            db.set_journal_mode(JournalMode::Delete),
            db.writer()
                .unwrap()
                .submit(insert)
                .unwrap()
                .wait()
                .map(drop),
            db.open_sidecar(site.join("data/new")).map(drop),
        ] {
            let error = outcome.unwrap_err();
            assert_matches!(
                error,
                Error::CapacityRefused {
                    reserve_bytes: NO_ROOM,
                    ..
                }
            );
            assert_eq!(error.code(), "sqlite_capacity_refused");
            assert!(error.is_out_of_space() && !error.is_retryable());
        }
        assert_eq!(db.diagnostics().guard.unwrap().refusals, 6);
        assert_eq!((rows(&db), db.diagnostics().wal_bytes), (1, Some(0)));
    }
    assert_eq!(fs::read(site.path()).unwrap(), before);
    assert!(!site.join("data/new").exists());
}

#[test]
fn reads_checkpoints_and_diagnostics_need_neither_room_nor_the_lease() {
    let site = Site::new();
    site.open(LONG_MS).write(insert).unwrap();
    let policy = site.policy(NO_ROOM, SHORT_MS);
    let _lease = policy.lease(site.join("data")).unwrap();
    for open in [Database::open, Database::open_standalone] {
        let db = open(site.path(), &policy).unwrap();
        assert_eq!(rows(&db), 1);
        let done = db.checkpointer().checkpoint(CheckpointMode::Truncate);
        assert!(!done.unwrap().busy);
        let report = db.diagnostics().guard.unwrap();
        let source = report.policy.reserve_bytes().source;
        assert_eq!(source, Source::Key("disk_reserve_bytes"));
        let device = fs::metadata(site.join("data")).unwrap().dev();
        assert_eq!(report.volume, device);
        assert!(report.probe.is_ok() && !report.has_room);
    }
}

#[test]
fn read_only_and_in_memory_databases_have_no_guard() {
    let site = Site::new();
    site.open(LONG_MS).write(insert).unwrap();
    let _lease = site.policy(0, SHORT_MS).lease(site.join("data")).unwrap();
    let read_only = Database::open_read_only(site.path()).unwrap();
    assert_matches!(read_only.write(insert), Err(Error::ReadOnly));
    let memory = with_table(Database::open_in_memory());
    memory.write(insert).unwrap();
    memory.vacuum().unwrap();
    for db in [read_only, memory] {
        assert_eq!(rows(&db), 1);
        assert!(db.diagnostics().guard.is_none());
    }
}

#[test]
fn vacuum_is_refused_without_an_estimate() {
    let (site, db) = Site::with_database(LONG_MS);
    let wal = site.join("data/db-wal");
    fs::remove_file(&wal).unwrap();
    std::os::unix::fs::symlink(&wal, &wal).unwrap();
    assert_eq!(db.vacuum().unwrap_err().phase(), Some(Phase::Probe));
}

#[test]
fn the_journal_mode_changes_both_ways_when_admitted() {
    let (_site, db) = Site::with_database(LONG_MS);
    for (mode, is_wal) in [(JournalMode::Delete, 0), (JournalMode::Wal, 1)] {
        db.write(insert).unwrap();
        rows(&db);
        db.set_journal_mode(mode).unwrap();
        let mode_is_wal = number(&db, "SELECT journal_mode = 'wal' FROM pragma_journal_mode");
        assert_eq!(mode_is_wal, is_wal);
    }
    assert_eq!(rows(&db), 2);
}

#[test]
fn read_connections_are_bounded() {
    let site = Site::new();
    let policy = site.policy(0, SHORT_MS);
    let db = with_table(Options::new().readers(1).open(site.path(), &policy));
    let read = || db.read(|_| Ok::<_, Error>(()));
    let outcome = db.read(|_| std::thread::scope(|scope| scope.spawn(read).join().unwrap()));
    let error = outcome.unwrap_err();
    assert!(error.is_retryable());
    read().unwrap();
}
