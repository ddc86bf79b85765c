//! Who the lease excludes, within a process and between processes.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use awc_sqlite_guard::{Database, Error, Phase, Settings};

use crate::{
    LONG_MS, SHORT_MS, Site, assert_passes, child, child_argument, insert, policy, rows, with_table,
};

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn a_waiter_times_out_retryably_and_leaves_the_queue() {
    let (site, db) = Site::with_database(SHORT_MS);
    let lease = site.policy(0, SHORT_MS).lease(site.join("data")).unwrap();
    let error = elsewhere(|| db.write(insert)).unwrap_err();
    assert_eq!(error.code(), "sqlite_capacity_unavailable");
    assert!(error.is_retryable());
    assert_eq!(error.phase().unwrap().to_string(), "lock_contended");
    drop(lease);
    db.write(insert).unwrap();
    assert_eq!(rows(&db), 1);
}

#[test]
fn reentry_fails_without_waiting_also_through_another_database() {
    let (site, db) = Site::with_database(LONG_MS);
    let sidecar = with_table(db.open_sidecar(site.join("data/sidecar")));
    let memory = with_table(Database::open_in_memory());
    for (outer, inner) in [(&db, &db), (&db, &sidecar), (&memory, &memory)] {
        // Had it waited, the phase would be `LockContended`.
        let error = outer.write(|_| inner.write(insert)).unwrap_err();
        assert_eq!(error.phase(), Some(Phase::Lock));
        assert!(!error.is_retryable());
        inner.write(insert).unwrap();
    }
}

#[test]
fn a_lease_moved_to_another_thread_still_excludes() {
    let (site, db) = Site::with_database(SHORT_MS);
    let lease = elsewhere(|| site.policy(0, SHORT_MS).lease(site.join("data"))).unwrap();
    let error = db.write(insert).unwrap_err();
    assert_eq!(error.phase(), Some(Phase::LockContended));
    drop(lease);
    db.write(insert).unwrap();
}

#[test]
fn lock_directories_are_isolated_and_aliases_are_not() {
    let site = Site::new();
    let _lease = site.policy(0, SHORT_MS).lease(site.join("data")).unwrap();
    assert_eq!(Site::new().open(SHORT_MS).write(insert).unwrap(), 1);
    std::os::unix::fs::symlink(site.join("locks"), site.join("alias")).unwrap();
    let lease = policy(site.join("alias"), 0, SHORT_MS).lease(site.join("data"));
    let error = lease.unwrap_err();
    assert_eq!(error.phase(), Some(Phase::Lock));
}

#[test]
fn an_unusable_lock_directory_refuses_writes_but_not_reads() {
    let (site, db) = Site::with_database(SHORT_MS);
    fs::remove_dir_all(site.join("locks")).unwrap();
    fs::write(site.join("locks"), "").unwrap();
    let error = db.write(insert).unwrap_err();
    assert_eq!(error.phase(), Some(Phase::Lock));
    assert!(!error.is_retryable());
    assert_eq!(rows(&db), 0);
    fs::remove_file(site.join("locks")).unwrap();
    db.write(insert).unwrap();
}

#[test]
fn killing_the_holder_frees_the_lease() {
    if let Some(dir) = child_argument() {
        let db = Database::open(dir.join("db"), &Settings::new().resolve().unwrap()).unwrap();
        let hold = db.write(|tx| {
            insert(tx)?;
            println!("holding");
            std::io::stdin().read(&mut [0]).map_err(Error::aborted)
        });
        panic!("not killed: {hold:?}");
    }
    let (site, db) = Site::with_database(SHORT_MS);
    let sidecar = with_table(db.open_sidecar(site.join("data/sidecar")));
    // The child will lock a new file, not the one that this process has open.
    fs::remove_dir_all(site.join("locks")).unwrap();
    let mut command = child(site.join("data"));
    site.policy(0, LONG_MS).pass_to(&mut command);
    let mut holder = command.stdin(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("holding")));

    let error = sidecar.write(insert).unwrap_err();
    assert_eq!(error.phase(), Some(Phase::LockContended));
    holder.kill().unwrap();
    holder.wait().unwrap();
    sidecar.write(insert).unwrap();
    db.write(insert).unwrap();
    assert_eq!(rows(&db), 1);
}

#[test]
fn processes_with_separate_databases_take_turns() {
    if let Some(path) = child_argument() {
        let db = with_table(Database::open(&path, &Settings::new().resolve().unwrap()));
        let counter = path.with_file_name("counter");
        for _ in 0..25 {
            db.write(|tx| {
                let count: u32 = fs::read_to_string(&counter).unwrap().parse().unwrap();
                thread::sleep(Duration::from_millis(1));
                fs::write(&counter, (count + 1).to_string()).unwrap();
                insert(tx)
            })
            .unwrap();
        }
        return;
    }
    let site = Site::new();
    fs::write(site.join("counter"), "0").unwrap();
    let policy = site.policy(0, LONG_MS);
    let spawn = |name| policy.pass_to(&mut child(site.join(name))).spawn().unwrap();
    let children = ["a", "b", "c", "d"].map(spawn);
    children.into_iter().for_each(assert_passes);
    assert_eq!(fs::read_to_string(site.join("counter")).unwrap(), "100");
}

#[test]
fn a_process_that_never_pauses_does_not_starve_another() {
    if let Some(dir) = child_argument() {
        let policy = Settings::new().resolve().unwrap();
        return (0..20).for_each(|_| {
            drop(policy.lease(&dir).unwrap());
            thread::sleep(Duration::from_millis(5));
        });
    }
    let site = Site::new();
    let (db, done) = (site.open(LONG_MS), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                db.write(|tx| insert(tx).inspect(|_| thread::sleep(Duration::from_millis(50))))
                    .unwrap();
            }
        });
        let policy = site.policy(0, LONG_MS);
        let status = policy.pass_to(&mut child(site.join("data"))).output();
        done.store(true, SeqCst);
        assert!(status.unwrap().status.success());
    });
}
