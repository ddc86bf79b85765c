//! The guard as a user sees it, on real SQLite. A reserve of zero always admits and one of
//! `u64::MAX` never does, so nothing here depends on the host's free space.

#![cfg(test)]

mod borrowed;
mod exclusive;
mod full_volume;
mod identity;
mod lease;
mod migrations;
mod refusals;
mod settings;
mod statements;
mod transactions;
mod wal;
mod writer;

use std::{path::PathBuf, process::Command};

use awc_sqlite_guard::{Database, Environment, Policy, Result, Settings, Transaction};
use tempfile::TempDir;

const NO_ROOM: u64 = u64::MAX;
const SHORT_MS: u64 = 100;
const LONG_MS: u64 = 10_000;

/// A directory for a database, with a lock directory of its own.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(TempDir::new().unwrap());
        std::fs::create_dir(site.join("data")).unwrap();
        site
    }

    fn with_database(deadline_ms: u64) -> (Self, Database) {
        let site = Self::new();
        let db = site.open(deadline_ms);
        (site, db)
    }

    fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn path(&self) -> PathBuf {
        self.join("data/db")
    }

    fn policy(&self, reserve: u64, deadline_ms: u64) -> Policy {
        policy(self.join("locks"), reserve, deadline_ms)
    }

    /// A database with room, holding an empty table `t`.
    fn open(&self, deadline_ms: u64) -> Database {
        with_table(Database::open(self.path(), &self.policy(0, deadline_ms)))
    }
}

fn policy(lock_dir: PathBuf, reserve: u64, deadline_ms: u64) -> Policy {
    let settings = Settings::new()
        .disk_reserve_bytes(reserve)
        .disk_guard_deadline_ms(deadline_ms);
    let settings = settings.lock_dir(lock_dir);
    settings.resolve_in(&Environment::default()).unwrap()
}

fn with_table(db: Result<Database>) -> Database {
    let db = db.unwrap();
    db.execute_script("CREATE TABLE IF NOT EXISTS t (x)")
        .unwrap();
    db
}

fn insert(tx: &Transaction<'_>) -> Result<usize> {
    tx.execute("INSERT INTO t VALUES (1)", [])
}

fn number(db: &Database, sql: &str) -> u64 {
    db.read(|reader| reader.query_row(sql, [], |row| row.get(0)))
        .unwrap()
}

fn rows(db: &Database) -> u64 {
    number(db, "SELECT count(*) FROM t")
}

/// Runs the calling test again in a child process, where [`child_argument`] gives `argument`.
fn child(argument: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let test = std::thread::current();
    command.args(["--exact", test.name().unwrap(), "--nocapture"]);
    command.env("GUARD_TEST_CHILD", argument);
    command.stdout(std::process::Stdio::piped());
    command
}

fn child_argument() -> Option<PathBuf> {
    std::env::var_os("GUARD_TEST_CHILD").map(PathBuf::from)
}

fn assert_passes(child: std::process::Child) {
    let output = child.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let has_passed = output.status.success() && report.contains("1 passed");
    assert!(has_passed, "{report}");
}
