//! Versioned migrations. A step is recorded in the transaction that completes it, so a step that is
//! refused or fails is never recorded as done.

use std::{fmt, path::Path};

use crate::{Database, Error, Reader, Result, Transaction};

const CREATE_TABLE: &str = "CREATE TABLE IF NOT EXISTS main.guard_migrations \
                             (version INTEGER PRIMARY KEY, name TEXT NOT NULL) WITHOUT ROWID";

/// Whether a backfill has more batches to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backfill {
    /// Commit this batch and run another.
    More,
    /// Commit this batch and record the step as done.
    Done,
}

type Run = dyn Fn(&Transaction<'_>) -> Result<Backfill> + Send + Sync;

/// A schema's history. A step's position is its version, so only ever append.
///
/// Finished steps are recorded by version and name in the table `guard_migrations`.
///
/// ```
/// use awc_sqlite_guard::{Backfill, Database, Migrations};
///
/// let migrations = Migrations::new()
///     .sql("files", "CREATE TABLE files (path TEXT)")
///     .sql("add length", "ALTER TABLE files ADD COLUMN length INTEGER")
///     .backfill("fill length", |tx| {
///         let changed = tx.execute(
///             "UPDATE files SET length = length(path) WHERE rowid IN
///                  (SELECT rowid FROM files WHERE length IS NULL AND path NOT NULL LIMIT 1000)",
///             [],
///         )?;
///         Ok(if changed == 0 { Backfill::Done } else { Backfill::More })
///     });
/// assert_eq!(Database::open_in_memory()?.migrate(&migrations)?, 3);
/// # Ok::<_, awc_sqlite_guard::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Migrations(Vec<(String, Box<Run>)>);

impl fmt::Debug for Migrations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().map(|(name, _)| name);
        f.debug_list().entries(names).finish()
    }
}

impl Migrations {
    /// A history with no steps, whose version is 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a step that runs `sql` in one guarded transaction.
    pub fn sql(self, name: impl Into<String>, sql: impl Into<String>) -> Self {
        let sql = sql.into();
        self.backfill(name, move |tx| {
            tx.execute_batch(&sql).map(|()| Backfill::Done)
        })
    }

    /// Appends a step that calls `batch` until it is done, each time in a new guarded transaction.
    ///
    /// After a refusal or a crash `batch` is called again, so it must find its place from the data.
    pub fn backfill(
        mut self,
        name: impl Into<String>,
        batch: impl Fn(&Transaction<'_>) -> Result<Backfill> + Send + Sync + 'static,
    ) -> Self {
        self.0.push((name.into(), Box::new(batch)));
        self
    }

    pub(crate) fn latest(&self) -> usize {
        self.0.len()
    }

    /// The database's version, if its history is a prefix of this one.
    pub(crate) fn version(&self, reader: &Reader<'_>, path: &Path) -> Result<usize> {
        let find = "SELECT 1 FROM main.sqlite_schema WHERE name = 'guard_migrations'";
        if reader.query_optional(find, [], |_| Ok(()))?.is_none() {
            return Ok(0);
        }
        let list = "SELECT name FROM main.guard_migrations ORDER BY version";
        let names: Vec<String> = reader.query_all(list, [], |row| row.get(0))?;
        for (version, (found, (expected, _))) in (1..).zip(names.iter().zip(&self.0)) {
            if found != expected {
                let (found, expected) = (found.clone(), expected.clone());
                return Err(Error::DivergedSchema {
                    path: path.into(),
                    version,
                    found,
                    expected,
                });
            }
        }
        let (found, supported) = (names.len(), self.latest());
        match names.into_iter().next_back() {
            Some(name) if found > supported => Err(Error::NewerSchema {
                path: path.into(),
                found,
                name,
                supported,
            }),
            _ => Ok(found),
        }
    }

    /// Runs one batch of the next step and returns the version reached. The version is read again
    /// here because another process may be migrating too.
    pub(crate) fn advance(&self, tx: &Transaction<'_>, path: &Path) -> Result<usize> {
        let version = self.version(tx, path)?;
        let Some((name, run)) = self.0.get(version) else {
            return Ok(version);
        };
        if run(tx)? == Backfill::More {
            return Ok(version);
        }
        tx.execute(CREATE_TABLE, [])?;
        let record = "INSERT INTO main.guard_migrations VALUES (?1, ?2)";
        tx.execute(record, (version + 1, name))?;
        Ok(version + 1)
    }
}

impl Database {
    /// Brings the schema up to date and returns its version. A newer database is refused.
    ///
    /// If the schema is up to date this only reads, so it succeeds on a full volume.
    pub fn migrate(&self, migrations: &Migrations) -> Result<usize> {
        let path = self.pool.path();
        let mut version = self.read(|reader| migrations.version(reader, path))?;
        while version < migrations.latest() {
            version = self.write(|tx| migrations.advance(tx, path))?;
        }
        Ok(version)
    }
}
