//! SQLite writes that are refused, with a typed error, before the disk is full.
//!
//! A write takes a lease on its volume, takes SQLite's write lock, samples free space, and only then
//! runs. At or below the reserve it gets [`Error::CapacityRefused`], while reads and checkpoints go on.
//!
//! ```
//! use awc_sqlite_guard::{Database, Migrations, Settings};
//!
//! # let dir = tempfile::tempdir()?;
//! # let (path, locks) = (dir.path().join("app.db"), dir.path().join("locks"));
//! # let reserve = 0;
//! let policy = Settings::new().disk_reserve_bytes(reserve).lock_dir(locks).resolve()?;
//! let db = Database::open(path, &policy)?;
//! db.migrate(&Migrations::new().sql("notes", "CREATE TABLE notes (body TEXT)"))?;
//!
//! db.write(|tx| tx.execute("INSERT INTO notes VALUES (?1)", ["hello"]))?;
//! let count: u64 = db.read(|r| r.query_row("SELECT count(*) FROM notes", [], |row| row.get(0)))?;
//! assert_eq!(count, 1);
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | choose the reserve, deadline and lock directory | [`Settings`], which resolves to a [`Policy`] |
//! | open a pool or a single connection | [`Database::open`], [`Database::open_standalone`], [`Options`] |
//! | read and write | [`Database::read`], [`Database::write`], [`Database::execute_script`] |
//! | await writes, and share commits between them | [`Writer`] |
//! | change the schema | [`Migrations`] |
//! | get space back | [`Checkpointer`], [`Database::vacuum`] |
//! | see why writes are refused | [`Database::diagnostics`], [`Error::code`] |
//!
//! # No way around
//!
//! Nothing here yields a [`rusqlite::Connection`]. A [`Transaction`] and its statements exist only
//! inside the closure that holds the lease. SQL that would escape is [`Error::Forbidden`]: a write
//! through a [`Reader`], `ATTACH`, `VACUUM INTO`, `COMMIT` inside a transaction, or a `PRAGMA` that
//! changes locking or journalling.
//!
//! # Limits
//!
//! The lease is cooperative: it orders the writers that use this crate with the same lock directory,
//! and anything else can still fill the volume. Admission does not know a transaction's size, so one
//! admitted transaction can cross the reserve, or fill the disk and get [`Error::Full`]. That is also
//! logged through [`tracing`]. Unix only.

#![forbid(unsafe_code)]

mod authorizer;
mod borrowed;
mod database;
mod diagnostics;
mod error;
mod guard;
mod lease;
mod migrate;
mod open;
mod options;
mod policy;
mod pool;
mod semaphore;
mod session;
mod settings;
mod settle;
mod sql;
#[cfg(test)]
mod tests;
mod volume;
mod wal;
mod writer;

pub use database::{Database, JournalMode};
pub use diagnostics::{Diagnostics, GuardDiagnostics};
pub use error::{Error, Phase, Result};
pub use lease::VolumeLease;
pub use migrate::{Backfill, Migrations};
pub use options::{Options, Synchronous};
pub use policy::{Policy, Setting, Source};
/// The rusqlite that rows, parameters and [`Migrations::run_on`] are typed by.
pub use rusqlite;
pub use settings::{Environment, Settings, SettingsError};
pub use sql::{Reader, Statement, Transaction};
pub use volume::Space;
pub use wal::{Checkpoint, CheckpointMode, Checkpointer};
pub use writer::{Pending, Writer};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
