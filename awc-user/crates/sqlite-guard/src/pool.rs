//! The connections of one database: one that writes and some that read.
//! A write takes the lease, then the write connection, and gives them back in the reverse order.

use std::{
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use rusqlite::OpenFlags;

use crate::{
    Error, Options, Reader, Result,
    guard::{DatabaseFile, Guard},
    semaphore::{Semaphore, lock},
    session::Session,
    settings::DEFAULT_DEADLINE_MS,
    settle::{self, Settlement},
    wal::Wal,
};

#[derive(Debug)]
pub(crate) struct Pool {
    // Fields drop in order. The guard's registration of the inode must end while a connection still
    // keeps that number from being reused, and only the writer can checkpoint if it closes last.
    /// `None` for a database that is in memory or read-only.
    pub(crate) guard: Option<Guard>,
    readers: Mutex<Vec<Session>>,
    reader_permits: Arc<Semaphore>,
    writer: Mutex<Option<Session>>,
    writer_permits: Arc<Semaphore>,
    /// `None` for a database in memory.
    pub(crate) file: Option<Arc<DatabaseFile>>,
    pub(crate) options: Options,
    pub(crate) wal: Wal,
    pub(crate) retired: AtomicBool,
}

impl Pool {
    pub(crate) fn new(
        file: Option<Arc<DatabaseFile>>,
        guard: Option<Guard>,
        options: Options,
    ) -> Self {
        Self {
            readers: Mutex::default(),
            reader_permits: Semaphore::new("every read connection", options.readers),
            writer: Mutex::default(),
            writer_permits: Semaphore::new("the write connection", 1),
            file,
            guard,
            wal: Wal::new(&options),
            options,
            retired: AtomicBool::new(false),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        let file = self.file.as_ref();
        file.map_or(Path::new(":memory:"), |file| &file.location.path)
    }

    pub(crate) fn timeout(&self) -> Duration {
        let default = Duration::from_millis(DEFAULT_DEADLINE_MS);
        let guard = self.guard.as_ref();
        guard.map_or(default, |guard| guard.policy.deadline())
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.file.is_some() && self.guard.is_none()
    }

    pub(crate) fn connect(&self, flags: OpenFlags) -> Result<Session> {
        // A database in memory was lost when its only connection closed.
        let file = self.file.as_ref().ok_or(Error::WriterSettlementUnknown)?;
        file.verify()?;
        let timeout = self.timeout();
        let session = self.options.connect(&file.location, flags, timeout)?;
        file.verify()?;
        Ok(session)
    }

    pub(crate) fn connect_writer(&self) -> Result<Session> {
        let mut session = self.connect(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        self.wal.watch(&mut session)?;
        Ok(session)
    }

    pub(crate) fn keep_writer(&self, session: Session) {
        *lock(&self.writer) = Some(session);
    }

    pub(crate) fn close_idle_readers(&self) {
        lock(&self.readers).clear();
    }

    pub(crate) fn read<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Reader<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let work = |session: &Session| {
            session.set_query_only(true)?;
            session.read(body)
        };
        if self.options.readers == 0 {
            return self.with_writer(work);
        }
        let deadline = Instant::now() + self.timeout();
        let _permit = self.reader_permits.acquire(self.path(), deadline)?;
        self.file.as_deref().map_or(Ok(()), DatabaseFile::verify)?;
        let idle = lock(&self.readers).pop();
        let session = idle.map_or_else(|| self.connect(OpenFlags::SQLITE_OPEN_READ_ONLY), Ok)?;
        let (outcome, settlement) = settle::run(session, work);
        if let Settlement::Clean(session) = settlement {
            lock(&self.readers).push(session);
        }
        settle::resume(outcome)
    }

    /// Runs `work` under the lease. `work` must sample free space before it writes.
    pub(crate) fn write<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Session) -> Result<T, E>,
    ) -> Result<T, E> {
        if self.is_read_only() {
            return Err(Error::ReadOnly.into());
        }
        self.check_not_retired()?;
        self.wal.drain_if_due(self)?;
        let lease = self.guard.as_ref().map(Guard::lease).transpose()?;
        let outcome = self.with_writer(|session| {
            self.check_not_retired()?;
            session.set_query_only(false)?;
            work(session)
        });
        drop(lease);
        outcome.inspect_err(|_| self.wal.trim_after_rollback(self))
    }

    fn check_not_retired(&self) -> Result<()> {
        if self.retired.load(SeqCst) {
            Err(Error::WriterSettlementUnknown)
        } else {
            Ok(())
        }
    }

    fn with_writer<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Session) -> Result<T, E>,
    ) -> Result<T, E> {
        let deadline = Instant::now() + self.timeout();
        let _permit = self.writer_permits.acquire(self.path(), deadline)?;
        // Taking the lease has just verified the file. Only if readers share this connection can
        // there have been a wait since then.
        if self.options.readers == 0 {
            self.file.as_deref().map_or(Ok(()), DatabaseFile::verify)?;
        }
        let idle = lock(&self.writer).take();
        let session = idle.map_or_else(|| self.connect_writer(), Ok)?;
        let (outcome, settlement) = settle::run(session, work);
        match settlement {
            Settlement::Clean(session) => self.keep_writer(session),
            // Replacing the connection would discard a database in memory.
            Settlement::Poisoned(session) if self.file.is_none() => {
                self.keep_writer(Session::own(session.conn)?)
            }
            Settlement::Poisoned(_) | Settlement::Closed => {}
            Settlement::Unknown => {
                self.retired.store(true, SeqCst);
                return settle::resume(outcome.map(|_| Err(Error::WriterSettlementUnknown.into())));
            }
        }
        settle::resume(outcome)
    }
}
