//! Why a transfer or a change to the cache did not happen.

use super::Shortage;
use crate::{
    disks::pressure::Level,
    storage::{cache, fetch::Limit, store::StoreError},
};

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Snapshot(awc_snapshot::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
    #[error(transparent)]
    Reserve(#[from] Shortage),
    #[error("{0}")]
    Full(Limit),
    #[error("this transfer was stopped to let in a tenant that had none running")]
    Displaced(Limit),
    /// `key` is the config key that set this tenant's quota.
    #[error("{limit}")]
    StoreFull { limit: Limit, key: String },
    /// `limit` is the threshold of the level that forbids the fetch.
    #[error("the state volume is at {level}")]
    Pressure { level: Level, limit: Limit },
    #[error("the transfer was cancelled, because the client went away")]
    Cancelled,
    #[error(
        "the snapshot has no path {0:?}; give one from its root that passes through no symlink"
    )]
    NoSuchPath(String),
    #[error("there is no pin {0:?}; `awc cache` lists them")]
    NoSuchPin(String),
}

/// Unwraps the errors of this module's checks and block sources, which the snapshot code has boxed.
impl From<awc_snapshot::Error> for Error {
    fn from(error: awc_snapshot::Error) -> Self {
        use awc_snapshot::Error::{ExportQuota, Source};
        match StoreError::try_from(error) {
            Ok(StoreError::Refused(cause)) | Err(Source(cause)) => cause
                .downcast::<Self>()
                .map(|own| *own)
                .or_else(|cause| cause.downcast().map(|cache| Self::Cache(*cache)))
                .unwrap_or_else(|cause| Self::Snapshot(Source(cause))),
            Err(ExportQuota { value, observed }) => Self::Full(Limit {
                key: "quota.max_export_bytes",
                value,
                observed,
            }),
            Ok(error) => Self::Snapshot(error.into()),
            Err(other) => Self::Snapshot(other),
        }
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        awc_snapshot::Error::from(error).into()
    }
}

impl From<awc_snapshot::FormatError> for Error {
    fn from(error: awc_snapshot::FormatError) -> Self {
        Self::Snapshot(error.into())
    }
}
