//! The size of the write-ahead log while readers hold it.

use std::{sync::mpsc, thread, time::Duration};

use assert_matches::assert_matches;
use awc_sqlite_guard::{CheckpointMode, Database, Error, Options, Result};

use crate::{LONG_MS, SHORT_MS, Site, insert, rows, with_table};

const TARGET: u64 = 256 << 10;
/// An upper bound on what one call of `grow` adds to the log.
const STEP: u64 = 64 << 10;

fn grow(db: &Database) -> Result<u64> {
    db.write(|tx| {
        let sql = "REPLACE INTO t (rowid, x) VALUES (1, randomblob(32768))";
        tx.execute(sql, [])
    })?;
    Ok(db.diagnostics().wal_bytes.unwrap())
}

fn holding<T>(db: &Database, work: impl FnOnce() -> T) -> T {
    db.read(|reader| {
        reader.query_all("SELECT 1 FROM t", [], |_| Ok(()))?;
        Ok::<_, Error>(work())
    })
    .unwrap()
}

/// The log's largest size over 200 writes, during which a snapshot is open at every instant: each
/// reader starts the next, and waits for it to have its snapshot, before it ends.
fn peak_under_overlapping_readers(options: Options) -> u64 {
    let site = Site::new();
    let db = &with_table(options.open(site.path(), &site.policy(0, LONG_MS)));
    let (started, running) = mpsc::channel();
    thread::scope(|scope| {
        let writer = scope.spawn(move || {
            running.recv().unwrap();
            (0..200).map(|_| grow(db).unwrap()).max().unwrap()
        });
        let mut _previous = None;
        while !writer.is_finished() {
            let ((end, ended), (ready, is_ready)) = (mpsc::channel::<()>(), mpsc::channel());
            let reader = scope.spawn(move || holding(db, || ready.send(()).map(|()| ended.recv())));
            is_ready.recv().unwrap();
            let _ = started.send(());
            thread::sleep(Duration::from_millis(2));
            _previous = Some((end, reader));
        }
        writer.join().unwrap()
    })
}

#[test]
fn the_log_stays_bounded_under_overlapping_readers() {
    let peak = peak_under_overlapping_readers(Options::new().wal_target_bytes(TARGET));
    assert!((TARGET..TARGET + STEP).contains(&peak), "{peak}");
    let unbounded = peak_under_overlapping_readers(Options::new().wal_target_bytes(u64::MAX));
    assert!(unbounded > 10 * TARGET, "{unbounded}");
}

#[test]
fn a_stuck_reader_lets_the_log_pass_its_target_but_not_its_limit() {
    let site = Site::new();
    let options = Options::new()
        .wal_target_bytes(TARGET)
        .wal_max_bytes(3 * TARGET);
    let db = with_table(options.open(site.path(), &site.policy(0, SHORT_MS)));
    holding(&db, || {
        let refusal = (0..100).find_map(|_| grow(&db).err());
        assert_matches!(refusal, Some(Error::WalLimit { .. }));
        assert!((3 * TARGET..3 * TARGET + STEP).contains(&db.diagnostics().wal_bytes.unwrap()));
    });
    assert!(grow(&db).unwrap() < STEP);
}

#[test]
fn a_checkpoint_reports_a_reader_in_its_way() {
    let (_site, db) = Site::with_database(SHORT_MS);
    let checkpointer = db.checkpointer();
    holding(&db, || {
        db.write(insert).unwrap();
        let partial = checkpointer.checkpoint(CheckpointMode::Passive).unwrap();
        assert!(partial.checkpointed_frames < partial.wal_frames);
        let truncated = checkpointer.checkpoint(CheckpointMode::Truncate);
        assert!(truncated.unwrap().busy);
    });
    let truncated = checkpointer.checkpoint(CheckpointMode::Truncate);
    assert!(!truncated.unwrap().busy);
    assert_eq!((db.diagnostics().wal_bytes, rows(&db)), (Some(0), 1));
}

#[test]
fn a_rolled_back_spill_is_trimmed_and_every_commit_survives() {
    let site = Site::new();
    let options = Options::new().wal_target_bytes(TARGET);
    let db = with_table(options.open(site.path(), &site.policy(0, LONG_MS)));
    let other = site.open(LONG_MS);
    holding(&db, || {
        db.write(insert).unwrap();
        // A commit that `db` has not seen.
        other.write(insert).unwrap();
        let committed = db.diagnostics().wal_bytes;
        let spill = db.write(|tx| {
            tx.execute("INSERT INTO t VALUES (zeroblob(5000000))", [])?;
            assert!(db.diagnostics().wal_bytes > Some(2_000_000));
            Err::<(), _>(Error::aborted("undo"))
        });
        assert_matches!(spill, Err(Error::Aborted(_)));
        assert_eq!(db.diagnostics().wal_bytes, committed);
    });
    // What a crash would leave: the log, and no index to it.
    for suffix in ["", "-wal"] {
        let original = site.join(&format!("data/db{suffix}"));
        std::fs::copy(original, site.join(&format!("copy{suffix}"))).unwrap();
    }
    assert_eq!(rows(&db.open_sidecar(site.join("copy")).unwrap()), 2);
    db.write(insert).unwrap();
    assert_eq!(rows(&other), 3);
}
