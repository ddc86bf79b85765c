//! The writer task: order, shared commits and isolation within a batch.

use std::sync::mpsc;

use assert_matches::assert_matches;
use awc_sqlite_guard::{Error, Result, Writer};

use crate::{LONG_MS, Site, insert, number, rows};

/// Keeps the task busy until the sender is dropped, so that later writes queue up.
fn stall(writer: &Writer) -> mpsc::Sender<()> {
    let ((release, held), (started, running)) = (mpsc::channel(), mpsc::channel());
    writer
        .submit(move |_| {
            started.send(()).map_err(Error::aborted)?;
            Ok::<_, Error>(held.recv())
        })
        .unwrap();
    running.recv().unwrap();
    release
}

#[tokio::test]
async fn an_awaited_write_is_committed_and_may_fail_with_its_own_error() {
    let (_site, db) = Site::with_database(LONG_MS);
    let writer = db.writer().unwrap();
    assert_eq!(writer.write(insert).await.unwrap(), 1);
    let own: Result<(), Box<dyn std::error::Error + Send + Sync>> = writer
        .write(|tx| Err(format!("undo {}", insert(tx)?).into()))
        .await;
    assert_eq!(own.unwrap_err().to_string(), "undo 1");
    assert_eq!(rows(&db), 1);
}

#[test]
fn a_full_queue_refuses_then_drains_in_order_in_few_commits() {
    let (_site, db) = Site::with_database(LONG_MS);
    let writer = db.writer().unwrap();
    let release = stall(&writer);
    let submit =
        |place: u32| writer.submit(move |tx| tx.execute("INSERT INTO t VALUES (?1)", [place]));
    let mut pending: Vec<_> = (1..=4096).map(|place| submit(place).unwrap()).collect();
    assert_matches!(submit(0), Err(Error::QueueFull));
    let last = pending.pop().unwrap();
    drop((pending, writer, release));
    last.wait().unwrap();
    assert_eq!(number(&db, "SELECT count(*) FROM t WHERE x = rowid"), 4096);
    // A commit for each would have grown the log to the automatic checkpoint, at 1000 pages.
    assert!(db.diagnostics().wal_bytes.unwrap() < 1000 * 4096);
}

#[test]
fn a_failure_or_panic_spares_the_rest_of_its_batch() {
    let (_site, db) = Site::with_database(LONG_MS);
    let writer = db.writer().unwrap();
    let release = stall(&writer);
    let pending = [
        writer.submit(insert),
        writer.submit(|tx| insert(tx).and(Err(Error::aborted("no")))),
        writer.submit(|tx| panic!("{:?}", insert(tx))),
        writer.submit(insert),
    ];
    drop(release);
    let outcomes = pending.map(|write| write.unwrap().wait());
    assert_matches!(
        outcomes,
        [Ok(1), Err(Error::Aborted(_)), Err(Error::Panicked), Ok(1)]
    );
    assert_eq!(rows(&db), 2);
}

#[test]
fn no_write_is_acknowledged_from_a_batch_that_rolled_back() {
    let (_site, db) = Site::with_database(LONG_MS);
    db.write(insert).unwrap();
    let writer = db.writer().unwrap();
    let release = stall(&writer);
    let before = writer.submit(insert).unwrap();
    let culprit =
        writer.submit(|tx| tx.execute("INSERT OR ROLLBACK INTO t (rowid) VALUES (1)", []));
    let culprit = culprit.unwrap();
    let after = writer.submit(insert).unwrap();
    drop(release);
    // On a slow machine the first write's batch can time out, and commit, before the culprit runs.
    let before = before.wait();
    assert!(matches!(before, Err(Error::RolledBack) | Ok(1)));
    assert_matches!(culprit.wait(), Err(Error::Sqlite(_)));
    after.wait().unwrap();
    assert_eq!(rows(&db), 2 + u64::from(before.is_ok()));
}
