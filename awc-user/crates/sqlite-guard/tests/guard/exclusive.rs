//! `Options::exclusive`: no mapped file, no other process, and the same data.

use std::fs;

use awc_sqlite_guard::{CheckpointMode, Database, Error, Options, rusqlite::ErrorCode};

use crate::{
    LONG_MS, SHORT_MS, Site, assert_passes, child, child_argument, insert, policy, rows, with_table,
};

fn exclusive() -> Options {
    Options::new().exclusive(true)
}

#[cfg(target_os = "linux")]
#[test]
fn no_connection_maps_a_file() {
    let site = Site::new();
    let is_mapped = || {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.contains(site.path().to_str().unwrap())
    };
    let shared = site.open(LONG_MS);
    assert!(is_mapped());
    drop(shared);

    let read_only = exclusive().open_read_only(site.path()).unwrap();
    assert_eq!((rows(&read_only), is_mapped()), (0, false));
    drop(read_only);

    let db = with_table(exclusive().open(site.path(), &site.policy(0, LONG_MS)));
    // A write goes on beside an open read.
    db.read(|reader| {
        reader.query_all("SELECT x FROM t", [], |_| Ok(()))?;
        db.write(insert)
    })
    .unwrap();
    let checkpoint = db.checkpointer().checkpoint(CheckpointMode::Truncate);
    assert!(!checkpoint.unwrap().busy);
    assert_eq!((rows(&db), is_mapped()), (1, false));
}

#[test]
fn another_process_is_kept_out() {
    if let Some(path) = child_argument() {
        let policy = policy(path.with_file_name("locks"), 0, SHORT_MS);
        let Err(Error::Sqlite(error)) = Database::open(path, &policy) else {
            panic!("SQLite did not refuse the second process");
        };
        return assert_eq!(error.sqlite_error_code(), Some(ErrorCode::DatabaseBusy));
    }
    let site = Site::new();
    let db = with_table(exclusive().open(site.path(), &site.policy(0, LONG_MS)));
    // Each opens a connection and closes it, which must not release the lock.
    drop(exclusive().open_read_only(site.path()).unwrap());
    (db.checkpointer().checkpoint(CheckpointMode::Passive)).unwrap();
    assert_passes(child(site.path()).spawn().unwrap());
}

#[test]
fn what_a_crash_of_a_shared_database_left_opens_whole_and_reading_changes_nothing() {
    let (site, crashed) = (Site::new(), Site::new());
    let db = site.open(LONG_MS);
    db.write(insert).unwrap();
    let files = ["data/db", "data/db-wal", "data/db-shm"];
    for file in files {
        fs::copy(site.join(file), crashed.join(file)).unwrap();
    }
    let contents = || files.map(|file| fs::read(crashed.join(file)).unwrap());
    let before = contents();
    let read_only = exclusive().open_read_only(crashed.path()).unwrap();
    assert_eq!(rows(&read_only), 1);
    assert!(matches!(read_only.write(insert), Err(Error::ReadOnly)));
    drop(read_only);
    assert!(contents() == before);

    let db = with_table(exclusive().open(crashed.path(), &crashed.policy(0, LONG_MS)));
    db.write(insert).unwrap();
    drop(db);
    // The `-shm` file is now out of date, which must not mislead a shared opening.
    assert_eq!(rows(&crashed.open(LONG_MS)), 2);
}
