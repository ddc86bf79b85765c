//! The handle that callers hold. Each method that can write goes through the pool's one guarded path.

use std::sync::Arc;

use crate::{Error, Reader, Result, Transaction, guard::Guard, pool::Pool, session::Session};

/// A guarded SQLite database. Clones share its connections, and every method blocks.
///
/// From async code, write through [`writer`](Self::writer) and read on a blocking thread. No method
/// gives out a connection:
///
/// ```compile_fail,E0616
/// let db = awc_sqlite_guard::Database::open_in_memory().unwrap();
/// let connections = db.pool;
/// ```
#[derive(Clone, Debug)]
pub struct Database {
    pub(crate) pool: Arc<Pool>,
}

/// How SQLite makes a commit atomic. The modes that cannot roll back after a crash are not offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JournalMode {
    /// A write-ahead log: readers and the writer do not block each other.
    Wal,
    /// A rollback journal, deleted at each commit.
    Delete,
}

impl JournalMode {
    pub(crate) fn apply(self, session: &Session) -> Result<()> {
        let name = match self {
            Self::Wal => "wal",
            Self::Delete => "delete",
        };
        let conn = &session.conn;
        let now: String = conn.pragma_update_and_check(None, "journal_mode", name, |r| r.get(0))?;
        if now == name {
            Ok(())
        } else {
            Err(Error::Forbidden(
                "this database cannot use that journal mode",
            ))
        }
    }
}

impl Database {
    /// Runs `body` on one snapshot. It takes no lease, and works with the reserve exhausted.
    pub fn read<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Reader<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.pool.read(body)
    }

    /// Runs `body` in a transaction, if the volume has room, and commits if it returns `Ok`.
    ///
    /// A panic rolls back and then continues. Writing to any database on the same volume from inside
    /// `body` fails at once.
    pub fn write<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Transaction<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        self.pool
            .write(|session| session.transact(self.pool.guard.as_ref(), body))
    }

    /// Runs statements in autocommit mode, under one lease and after one sample of free space.
    ///
    /// Statements before a failure stay committed. The script may hold its own `BEGIN` and
    /// `COMMIT`; a transaction that it leaves open is rolled back. Foreign keys are enforced again
    /// afterwards.
    pub fn execute_script(&self, sql: &str) -> Result<()> {
        self.autocommit(|_| Ok(0), |session| session.script(sql))
    }

    /// Rebuilds the database, if the volume has room for it and its log on top of the reserve.
    pub fn vacuum(&self) -> Result<()> {
        self.autocommit(Guard::vacuum_headroom, |session| session.control("VACUUM"))
    }

    /// Changes the journal mode, as a guarded write. Leaving WAL fails while anyone is reading.
    pub fn set_journal_mode(&self, mode: JournalMode) -> Result<()> {
        let change_mode = |session: &Session| {
            self.pool.close_idle_readers();
            mode.apply(session)?;
            self.pool.wal.note_page_size(session)
        };
        self.autocommit(|_| Ok(0), change_mode)
    }

    fn autocommit(
        &self,
        headroom: impl FnOnce(&Guard) -> Result<u64>,
        work: impl FnOnce(&Session) -> Result<()>,
    ) -> Result<()> {
        self.pool.write(|session| {
            if let Some(guard) = &self.pool.guard {
                guard.admit(headroom(guard)?)?;
            }
            work(session)
        })
    }
}
