//! A report of a database's state. Gathering it takes no lease and no connection, and cannot fail.

use std::{path::PathBuf, sync::atomic::Ordering::SeqCst};

use crate::{Database, Policy, Result, Space};

/// The state of one database.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Diagnostics {
    /// The file, with symlinks resolved, or `:memory:`.
    pub path: PathBuf,
    /// The size of the write-ahead log, if it can be found.
    pub wal_bytes: Option<u64>,
    /// Whether writes are refused for good, because a transaction could not be ended.
    pub retired: bool,
    /// Absent for a database that is read-only or in memory.
    pub guard: Option<GuardDiagnostics>,
}

/// The guard's settings and a fresh sample of its volume.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GuardDiagnostics {
    /// Each value in force, and its source.
    pub policy: Policy,
    /// The volume's device number, as captured at open. It names the lock file.
    pub volume: u64,
    /// The directory whose free space is sampled.
    pub probe_path: PathBuf,
    /// The volume's free space, or the error that kept it from being measured.
    pub probe: Result<Space>,
    /// Whether that sample would admit a write.
    pub has_room: bool,
    /// Transactions and scripts refused for lack of space since the database was opened.
    pub refusals: u64,
}

impl Database {
    /// Reports the settings in force and samples the volume.
    pub fn diagnostics(&self) -> Diagnostics {
        let pool = &self.pool;
        let guard = pool.guard.as_ref().map(|guard| {
            let volume = &guard.file.location.volume;
            let probe = guard.file.verify().and_then(|()| volume.probe());
            GuardDiagnostics {
                policy: guard.policy.clone(),
                volume: volume.device(),
                probe_path: volume.dir.clone(),
                has_room: (probe.as_ref())
                    .is_ok_and(|space| guard.policy.admit(space.available_bytes, 0).is_ok()),
                probe,
                refusals: guard.refusals.load(SeqCst),
            }
        });
        let file = pool.file.as_ref();
        Diagnostics {
            path: pool.path().to_owned(),
            wal_bytes: file.and_then(|file| file.location.wal_bytes().ok()),
            retired: pool.retired.load(SeqCst),
            guard,
        }
    }
}
