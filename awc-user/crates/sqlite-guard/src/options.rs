//! How a database is opened, and the settings that each of its connections is given.

use std::{path::Path, time::Duration};

use rusqlite::{Connection, FileControl, MAIN_DB, OpenFlags, config::DbConfig};

use crate::{Database, Policy, Result, guard::Location, session::Session};

/// What a commit survives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Synchronous {
    /// A commit survives a power failure.
    Full,
    /// A commit survives a crash of the process. A power failure can undo the latest commits.
    Normal,
}

/// How to open a [`Database`], when the defaults will not do.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) readers: usize,
    synchronous: Synchronous,
    pub(crate) exclusive: bool,
    pub(crate) wal_target_bytes: u64,
    pub(crate) wal_max_bytes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            readers: 8,
            synchronous: Synchronous::Full,
            exclusive: false,
            wal_target_bytes: 16 << 20,
            wal_max_bytes: 1 << 30,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most read connections to open: 8 by default. With none, reads share the write connection.
    pub fn readers(mut self, count: usize) -> Self {
        self.readers = count;
        self
    }

    /// [`Synchronous::Full`] by default.
    pub fn synchronous(mut self, level: Synchronous) -> Self {
        self.synchronous = level;
        self
    }

    /// Keeps other processes out while the database is open. Off by default.
    ///
    /// SQLite then holds the index of the write-ahead log on the heap. Otherwise it maps a `-shm` file,
    /// and on a full volume a store into that mapping can kill the process with SIGBUS. Use the same
    /// value wherever this process opens the file.
    pub fn exclusive(mut self, exclusive: bool) -> Self {
        self.exclusive = exclusive;
        self
    }

    /// When the log passes this size, 16 MiB by default, a write first waits up to the deadline for
    /// older readers and empties the log. If a reader outlasts the wait, the log may grow as much
    /// again.
    pub fn wal_target_bytes(mut self, bytes: u64) -> Self {
        self.wal_target_bytes = bytes;
        self
    }

    /// When the log passes this size, 1 GiB by default, writes are refused until it can be emptied.
    pub fn wal_max_bytes(mut self, bytes: u64) -> Self {
        self.wal_max_bytes = bytes;
        self
    }

    /// Like [`Database::open`], with these options.
    pub fn open(&self, path: impl AsRef<Path>, policy: &Policy) -> Result<Database> {
        Database::open_file(path.as_ref(), Some(policy), self)
    }

    /// Like [`Database::open_read_only`], with these options. An [exclusive](Self::exclusive) open
    /// changes nothing either, but its lock needs permission to write the file.
    pub fn open_read_only(&self, path: impl AsRef<Path>) -> Result<Database> {
        // There is no write connection for reads to share.
        let options = self.clone().readers(self.readers.max(1));
        Database::open_file(path.as_ref(), None, &options)
    }

    pub(crate) fn connect(
        &self,
        location: &Location,
        flags: OpenFlags,
        timeout: Duration,
    ) -> Result<Session> {
        let connect = || {
            let conn = self.open_connection(&location.path, flags)?;
            conn.busy_timeout(timeout)?;
            conn.set_db_config(DbConfig::SQLITE_DBCONFIG_DEFENSIVE, true)?;
            // Keeping the log and its index across a close means that reopening needs no new inode.
            conn.file_control(Some(MAIN_DB), FileControl::PersistWal(&mut 1))?;
            let synchronous = match self.synchronous {
                Synchronous::Full => "FULL",
                Synchronous::Normal => "NORMAL",
            };
            // These read the schema, so a database that cannot be opened fails here.
            conn.pragma_update(None, "synchronous", synchronous)?;
            conn.pragma_update(None, "foreign_keys", true)?;
            let limit = i64::try_from(self.wal_target_bytes).unwrap_or(i64::MAX);
            conn.pragma_update(None, "journal_size_limit", limit)?;
            Session::own(conn)
        };
        connect().map_err(|error| location.explain(error))
    }

    fn open_connection(&self, path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
        let mut flags = flags | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        if !self.exclusive {
            return Connection::open_with_flags(path, flags);
        }
        // `unix-excl` takes its lock only through a writable descriptor, and maps the `-shm` file
        // without one. So a reader is opened for writing, and `query_only` keeps it from writing.
        let is_reader = flags.contains(OpenFlags::SQLITE_OPEN_READ_ONLY);
        flags.remove(OpenFlags::SQLITE_OPEN_READ_ONLY);
        flags.insert(OpenFlags::SQLITE_OPEN_READ_WRITE);
        let conn = Connection::open_with_flags_and_vfs(path, flags, c"unix-excl")?;
        conn.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, is_reader)?;
        Ok(conn)
    }
}
