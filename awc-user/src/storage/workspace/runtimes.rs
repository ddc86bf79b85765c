//! The async runtimes that workspace operations use, from their own blocking threads.

use std::{io, mem, time::Duration};

use tokio::runtime::{Builder, Handle};

use crate::storage::store::{StoreError, with_idle_timeout};

pub(super) const BRIEF_WAIT: Duration = Duration::from_secs(2);

/// How long to wait for the store.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// Until the store's own retries end.
    Full,
    /// Until the store has been silent for [`BRIEF_WAIT`]. Any lease call can safely be cut short.
    Brief,
}

#[derive(Clone)]
pub(super) struct Runtimes {
    /// The daemon's main thread, which also accepts connections and feeds the watchdog. It runs
    /// lease renewals and other small requests.
    pub main: Handle,
    /// Runs uploads, compression and prefetching. Nothing may block its one worker: a pooled HTTP
    /// connection is driven by the runtime that opened it, and any small request may reuse it.
    pub bulk: Handle,
}

impl Runtimes {
    /// Must be called within the daemon's main runtime.
    pub(super) fn start() -> io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("workspace-bulk")
            .enable_all()
            .build()?;
        let (main, bulk) = (Handle::current(), runtime.handle().clone());
        // It ends with the process. A drop would wait for threads that a hung disk may hold, and
        // would close pooled connections that the daemon's last writes may be using.
        mem::forget(runtime);
        Ok(Self { main, bulk })
    }

    pub(super) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.main.block_on(future)
    }

    pub(super) fn ask<T>(
        &self,
        wait: Wait,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        match wait {
            Wait::Full => self.block_on(call),
            Wait::Brief => self.block_on(with_idle_timeout(BRIEF_WAIT, call)),
        }
    }
}
