//! Every way a call can fail. Codes are stable, and a refusal is never confused with SQLite's own failure.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rusqlite::{ErrorCode, ffi};

use crate::SettingsError;

/// A result whose error is [`Error`] unless stated.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Cloneable, because one failed commit answers every write in its batch.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The volume has too little free space. Nothing was written.
    #[error(
        "write refused: {available_bytes} bytes are available, and it needs more than the reserve of \
         {reserve_bytes} plus {headroom_bytes} of headroom; free some space or lower disk_reserve_bytes"
    )]
    #[non_exhaustive]
    CapacityRefused {
        /// Bytes available to unprivileged users.
        available_bytes: u64,
        /// The reserve in force.
        reserve_bytes: u64,
        /// What the operation was estimated to need. Zero except for VACUUM.
        headroom_bytes: u64,
    },
    /// The guard could not decide whether there is room. Nothing was written.
    #[error("disk guard unavailable ({phase}) at {path:?}: {cause}")]
    #[non_exhaustive]
    CapacityUnavailable {
        /// The step that failed.
        phase: Phase,
        /// The file or directory concerned.
        path: PathBuf,
        /// The underlying error.
        cause: Arc<io::Error>,
    },
    /// SQLite itself ran out of room, after the write was admitted.
    #[error(
        "SQLite found the database or disk full (code {primary_code}, extended {extended_code})"
    )]
    #[non_exhaustive]
    Full {
        /// SQLite's primary result code.
        primary_code: i32,
        /// SQLite's extended result code.
        extended_code: i32,
    },
    /// SQLite could not create or size the files that a connection needs.
    #[error(
        "cannot open {path:?}: its volume has no free {resource}; free some and try again ({cause})"
    )]
    #[non_exhaustive]
    VolumeExhausted {
        /// The database.
        path: PathBuf,
        /// `"bytes"` or `"inodes"`.
        resource: &'static str,
        /// SQLite's own error.
        cause: Arc<rusqlite::Error>,
    },
    /// A reader keeps the write-ahead log from being emptied, and it has reached its limit.
    #[error(
        "write refused: the write-ahead log holds {wal_bytes} bytes and its limit is {limit_bytes}; \
         end the oldest reader or raise wal_max_bytes"
    )]
    #[non_exhaustive]
    WalLimit {
        /// The log's size.
        wal_bytes: u64,
        /// The limit in force.
        limit_bytes: u64,
    },
    /// A transaction could be neither rolled back nor closed. Its connection is retired.
    #[error(
        "a transaction could not be ended and may still hold SQLite's write lock; restart the process"
    )]
    WriterSettlementUnknown,
    /// A migration failed, and only closing the caller's connection could roll it back.
    #[error("the connection was closed to roll back; open a new one ({0})")]
    ConnectionClosed(Box<Error>),
    /// The SQL would have gone around the guard.
    #[error("statement refused: {0}")]
    Forbidden(&'static str),
    /// SQLite rolled the transaction back after an earlier statement in it failed.
    #[error("the transaction was rolled back by an earlier failure in it; nothing was committed")]
    RolledBack,
    /// A script ended, or a caller's connection arrived, inside a transaction.
    #[error("a transaction was left open; end it with COMMIT or ROLLBACK")]
    OpenTransaction,
    /// The database was opened read-only.
    #[error("the database was opened read-only")]
    ReadOnly,
    /// A newer program has migrated the database.
    #[error(
        "{path:?} has schema version {found} ({name:?}), newer than this program's {supported}; \
         upgrade the program"
    )]
    #[non_exhaustive]
    NewerSchema {
        /// The database.
        path: PathBuf,
        /// The database's schema version.
        found: usize,
        /// The name of the database's last migration.
        name: String,
        /// The last version that this program knows.
        supported: usize,
    },
    /// The database was migrated by a different list of steps.
    #[error(
        "migration {version} of {path:?} was {found:?}, not {expected:?}; only append to the list"
    )]
    #[non_exhaustive]
    DivergedSchema {
        /// The database.
        path: PathBuf,
        /// The first version that differs.
        version: usize,
        /// That migration's name in the database.
        found: String,
        /// That migration's name in this program.
        expected: String,
    },
    /// The writer task's queue has no room.
    #[error(
        "the writer's queue is full at {} writes; try again",
        crate::writer::QUEUE_CAPACITY
    )]
    QueueFull,
    /// A write panicked on the writer task, and was rolled back.
    #[error("the write panicked and was rolled back")]
    Panicked,
    /// The writer task could not start, or has gone.
    #[error("the writer task is not running: {0}")]
    WriterStopped(Arc<io::Error>),
    /// A setting is invalid or contradicts another.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// The caller's own reason to roll back: see [`Error::aborted`].
    #[error(transparent)]
    Aborted(Arc<dyn std::error::Error + Send + Sync>),
    /// Any other error from SQLite.
    #[error(transparent)]
    Sqlite(Arc<rusqlite::Error>),
}

/// The step of admission that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// The path no longer leads to the file, directory or volume that was opened.
    Identity,
    /// The lock file cannot be used, or this thread already holds what it asked for.
    Lock,
    /// Other callers held the lease, or every connection, until the deadline.
    LockContended,
    /// Free space, or the size of the database, could not be measured.
    Probe,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Identity => "identity",
            Self::Lock => "lock",
            Self::LockContended => "lock_contended",
            Self::Probe => "probe",
        })
    }
}

impl Phase {
    pub(crate) fn error(self, path: &Path, cause: io::Error) -> Error {
        Error::CapacityUnavailable {
            phase: self,
            path: path.to_owned(),
            cause: Arc::new(cause),
        }
    }
}

impl Error {
    /// Wraps the caller's own error, to fail a migration with it.
    pub fn aborted(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Aborted(cause.into().into())
    }

    /// A stable name for logs, metrics and APIs.
    pub fn code(&self) -> &'static str {
        match self {
            Self::CapacityRefused { .. } => "sqlite_capacity_refused",
            Self::CapacityUnavailable { .. } => "sqlite_capacity_unavailable",
            Self::Full { .. } => "sqlite_full",
            Self::VolumeExhausted { .. } => "sqlite_volume_exhausted",
            Self::WalLimit { .. } => "sqlite_wal_limit",
            Self::WriterSettlementUnknown => "sqlite_writer_settlement_unknown",
            Self::ConnectionClosed(_) => "sqlite_connection_closed",
            Self::Forbidden(_) => "sqlite_statement_forbidden",
            Self::RolledBack => "sqlite_rolled_back",
            Self::OpenTransaction => "sqlite_open_transaction",
            Self::ReadOnly => "sqlite_read_only",
            Self::NewerSchema { .. } => "sqlite_schema_newer",
            Self::DivergedSchema { .. } => "sqlite_schema_diverged",
            Self::QueueFull => "sqlite_writer_queue_full",
            Self::Panicked => "sqlite_write_panicked",
            Self::WriterStopped(_) => "sqlite_writer_stopped",
            Self::Settings(_) => "sqlite_settings_invalid",
            Self::Aborted(_) => "sqlite_aborted",
            Self::Sqlite(_) => "sqlite_error",
        }
    }

    /// The phase of a [`CapacityUnavailable`](Self::CapacityUnavailable).
    pub fn phase(&self) -> Option<Phase> {
        match self {
            Self::CapacityUnavailable { phase, .. } => Some(*phase),
            _ => None,
        }
    }

    /// Whether the call only lost to other callers, so that repeating it may be enough.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::QueueFull) || self.phase() == Some(Phase::LockContended)
    }

    /// Whether the call may succeed once bytes or inodes have been freed.
    pub fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::CapacityRefused { .. } | Self::Full { .. } | Self::VolumeExhausted { .. } => true,
            Self::CapacityUnavailable { cause, .. } => {
                matches!(cause.kind(), StorageFull | QuotaExceeded)
            }
            _ => false,
        }
    }

    /// rusqlite's error, to tell a constraint violation from a missing row, say.
    pub fn as_sqlite(&self) -> Option<&rusqlite::Error> {
        match self {
            Self::Sqlite(cause) | Self::VolumeExhausted { cause, .. } => Some(cause),
            _ => None,
        }
    }
}

/// Every native error passes here, so `SQLITE_FULL` is logged even if the caller then drops it.
impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error() {
            Some(native) if native.code == ErrorCode::DiskFull => {
                let (primary_code, extended_code) = (ffi::SQLITE_FULL, native.extended_code.into());
                tracing::error!(primary_code, extended_code, "SQLITE_FULL: {error}");
                Self::Full {
                    primary_code,
                    extended_code,
                }
            }
            _ => Self::Sqlite(Arc::new(error)),
        }
    }
}
