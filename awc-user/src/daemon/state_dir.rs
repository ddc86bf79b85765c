//! The state directory, which one daemon holds at a time.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("another awcd is already running on {0:?}; stop it, or set another state_dir")]
    InUse(PathBuf),
    #[error(
        "cannot use {0:?} for state: {1}; run awcd as root, or set state_dir to a directory that it may write"
    )]
    Unusable(PathBuf, io::Error),
}

/// The lock is on the directory itself, so taking it needs no free byte or inode, and the
/// kernel releases it however the daemon ends.
pub(super) struct StateDir {
    _lock: File,
}

impl StateDir {
    pub(super) fn claim(path: &Path) -> Result<Self, Error> {
        let unusable = |error| Error::Unusable(path.into(), error);
        (DirBuilder::new().recursive(true).mode(0o711).create(path)).map_err(unusable)?;
        let directory = File::open(path).map_err(unusable)?;
        match directory.try_lock() {
            Ok(()) => Ok(Self { _lock: directory }),
            Err(TryLockError::WouldBlock) => Err(Error::InUse(path.into())),
            Err(TryLockError::Error(error)) => Err(unusable(error)),
        }
    }
}
