//! The connections of one database: one that writes and some that read.
//! A write takes the lease, then the write connection, and gives them back in the reverse order.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rusqlite::OpenFlags;

use crate::guard::{Guard, Pinned};
use crate::link::Link;
use crate::queue::{Queue, lock};
use crate::settings::DEFAULT_DEADLINE_MS;
use crate::settle::{self, Settlement};
use crate::wal::Wal;
use crate::{Error, Options, Reader, Result};

#[derive(Debug)]
pub(crate) struct Pool {
    // Fields drop in order. The guard's claim on the inode must end while a connection still keeps that
    // number from being reused, and only the writer can checkpoint as the last one out.
    /// Absent in memory and when read-only.
    pub(crate) guard: Option<Guard>,
    readers: Mutex<Vec<Link>>,
    reader_queue: Arc<Queue>,
    writer: Mutex<Option<Link>>,
    writer_queue: Arc<Queue>,
    /// Absent in memory.
    pub(crate) file: Option<Arc<Pinned>>,
    pub(crate) options: Options,
    pub(crate) wal: Wal,
    pub(crate) retired: AtomicBool,
}

impl Pool {
    pub(crate) fn new(file: Option<Arc<Pinned>>, guard: Option<Guard>, options: Options) -> Self {
        Self {
            readers: Mutex::default(),
            reader_queue: Queue::new("every read connection", options.readers),
            writer: Mutex::default(),
            writer_queue: Queue::new("the write connection", 1),
            file,
            guard,
            wal: Wal::new(&options),
            options,
            retired: AtomicBool::new(false),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        self.file
            .as_ref()
            .map_or(Path::new(":memory:"), |file| &file.location.path)
    }

    pub(crate) fn patience(&self) -> Duration {
        let default = Duration::from_millis(DEFAULT_DEADLINE_MS);
        self.guard
            .as_ref()
            .map_or(default, |guard| guard.policy.deadline())
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.file.is_some() && self.guard.is_none()
    }

    pub(crate) fn connect(&self, flags: OpenFlags) -> Result<Link> {
        // A database in memory went with its only connection.
        let file = self.file.as_ref().ok_or(Error::WriterSettlementUnknown)?;
        file.verify()?;
        let link = self
            .options
            .connect(&file.location, flags, self.patience())?;
        file.verify()?;
        Ok(link)
    }

    pub(crate) fn connect_writer(&self) -> Result<Link> {
        let mut link = self.connect(OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        self.wal.watch(&mut link)?;
        Ok(link)
    }

    pub(crate) fn keep_writer(&self, link: Link) {
        *lock(&self.writer) = Some(link);
    }

    pub(crate) fn close_idle_readers(&self) {
        lock(&self.readers).clear();
    }

    pub(crate) fn read<T, E: From<Error>>(
        &self,
        body: impl FnOnce(&Reader<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let work = |link: &Link| {
            link.set_query_only(true)?;
            link.read(body)
        };
        if self.options.readers == 0 {
            return self.with_writer(work);
        }
        let _turn = self
            .reader_queue
            .enter(self.path(), Instant::now() + self.patience())?;
        self.file.as_deref().map_or(Ok(()), Pinned::verify)?;
        let idle = lock(&self.readers).pop();
        let link = idle.map_or_else(|| self.connect(OpenFlags::SQLITE_OPEN_READ_ONLY), Ok)?;
        let (outcome, settlement) = settle::run(link, work);
        if let Settlement::Clean(link) = settlement {
            lock(&self.readers).push(link);
        }
        settle::resume(outcome)
    }

    /// Runs `work` under the lease. It must sample before it writes.
    pub(crate) fn write<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Link) -> Result<T, E>,
    ) -> Result<T, E> {
        if self.is_read_only() {
            return Err(Error::ReadOnly.into());
        }
        self.in_service()?;
        self.wal.make_room(self)?;
        let lease = self.guard.as_ref().map(Guard::lease).transpose()?;
        let outcome = self.with_writer(|link| {
            self.in_service()?;
            link.set_query_only(false)?;
            work(link)
        });
        drop(lease);
        outcome.inspect_err(|_| self.wal.shed_slack(self))
    }

    fn in_service(&self) -> Result<()> {
        if self.retired.load(SeqCst) {
            Err(Error::WriterSettlementUnknown)
        } else {
            Ok(())
        }
    }

    fn with_writer<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&Link) -> Result<T, E>,
    ) -> Result<T, E> {
        let _turn = self
            .writer_queue
            .enter(self.path(), Instant::now() + self.patience())?;
        // Unless readers share this connection, the lease has just checked the file and left nobody to
        // wait for since.
        if self.options.readers == 0 {
            self.file.as_deref().map_or(Ok(()), Pinned::verify)?;
        }
        let idle = lock(&self.writer).take();
        let link = idle.map_or_else(|| self.connect_writer(), Ok)?;
        let (outcome, settlement) = settle::run(link, work);
        match settlement {
            Settlement::Clean(link) => self.keep_writer(link),
            // Replacing the connection would discard a database in memory.
            Settlement::Poisoned(link) if self.file.is_none() => {
                self.keep_writer(Link::own(link.conn)?)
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
