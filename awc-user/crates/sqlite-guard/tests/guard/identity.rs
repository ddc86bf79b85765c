//! A path that stops leading to what was opened.

use std::{fs, os::unix::fs::symlink};

use awc_sqlite_guard::{CheckpointMode, Database, Error, Phase};

use crate::{LONG_MS, Site, insert, rows};

fn assert_lost(db: &Database) {
    for error in [
        db.write(insert).unwrap_err(),
        db.read(|_| Ok::<_, Error>(())).unwrap_err(),
        db.checkpointer()
            .checkpoint(CheckpointMode::Passive)
            .unwrap_err(),
        db.diagnostics().guard.unwrap().probe.unwrap_err(),
    ] {
        assert_eq!(error.phase(), Some(Phase::Identity), "{error}");
        assert!(!error.is_retryable(), "{error}");
    }
}

#[test]
fn a_replaced_directory_is_refused_until_it_is_back() {
    let (site, db) = Site::with_database(LONG_MS);
    assert_eq!(rows(&db), 0);
    fs::rename(site.join("data"), site.join("old")).unwrap();
    assert_lost(&db);
    fs::create_dir(site.join("data")).unwrap();
    assert_lost(&db);
    // The very same file, but its log is in the old directory.
    fs::hard_link(site.join("old/db"), site.path()).unwrap();
    assert_lost(&db);
    fs::remove_dir_all(site.join("data")).unwrap();
    fs::rename(site.join("old"), site.join("data")).unwrap();
    db.write(insert).unwrap();
    assert_eq!(rows(&db), 1);
}

#[test]
fn a_replaced_file_is_refused_at_checkout() {
    let (site, db) = Site::with_database(LONG_MS);
    let standalone = Database::open_standalone(site.path(), &site.policy(0, LONG_MS)).unwrap();
    assert_eq!(rows(&db), 0);
    fs::write(site.join("other"), "").unwrap();
    fs::rename(site.join("other"), site.path()).unwrap();
    assert_lost(&db);
    assert_lost(&standalone);
}

#[test]
fn a_symlink_is_probed_at_its_target_and_may_not_move() {
    let site = Site::new();
    drop(site.open(LONG_MS));
    symlink(site.path(), site.join("link")).unwrap();
    let db = Database::open(site.join("link"), &site.policy(0, LONG_MS)).unwrap();
    let data_dir = site.join("data").canonicalize().unwrap();
    assert_eq!(db.diagnostics().guard.unwrap().probe_path, data_dir);
    fs::remove_file(site.join("link")).unwrap();
    fs::write(site.join("link"), "").unwrap();
    assert_lost(&db);
}

#[test]
fn a_path_that_cannot_hold_a_database_is_named() {
    let site = Site::new();
    symlink(site.join("nowhere"), site.join("dangling")).unwrap();
    for path in [
        site.join("missing/db"),
        site.join("data"),
        site.join("dangling"),
        ":memory:".into(),
    ] {
        let error = Database::open(&path, &site.policy(0, LONG_MS)).unwrap_err();
        assert_eq!(error.phase(), Some(Phase::Identity));
        let names_path = error.to_string().contains(path.to_str().unwrap());
        assert!(names_path, "{error}");
    }
}
