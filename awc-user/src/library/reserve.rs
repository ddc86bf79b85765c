//! The check that new work passes before it takes space: the volume's level, and its free bytes now.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::watch;

use crate::{
    pressure::{self, Level, Report},
    sys::{block::DeviceNumber, mounts::MountWatch, space},
    text::Bytes,
};

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error(
    "the volume is at {level} with {} free, and this needs a level below {} and more than {} free (pressure.checkpoint_reserve_bytes); free some space, or wait for the level to fall",
    Bytes(*free_bytes), Level::NewMountsDisabled, Bytes(*reserve_bytes)
)]
pub(crate) struct Shortage {
    /// What would be left after the write.
    pub free_bytes: u64,
    pub reserve_bytes: u64,
    pub level: Level,
}

/// The reserve of the volume that holds one directory. Clones are one reserve.
#[derive(Clone)]
pub(crate) struct Reserve {
    directory: PathBuf,
    /// Found at the first check, because finding it can block.
    device: OnceLock<DeviceNumber>,
    /// Unset, it is the volume's own reserve.
    bytes: Option<u64>,
    report: watch::Receiver<Arc<Report>>,
    promised: Arc<AtomicU64>,
}

/// Bytes that were admitted and may not have reached the disk. Other checks count them as taken.
pub(super) struct Promise(Arc<AtomicU64>, u64);

impl Reserve {
    pub(super) fn new(
        directory: &Path,
        bytes: Option<u64>,
        report: watch::Receiver<Arc<Report>>,
    ) -> Self {
        Self {
            directory: directory.into(),
            device: OnceLock::new(),
            bytes,
            report,
            promised: Arc::default(),
        }
    }

    /// Blocks for as long as the filesystem hangs.
    pub(crate) fn check(&self) -> Result<(), Shortage> {
        self.promise(0).map(drop)
    }

    /// Admits a write of `bytes`. Blocks likewise.
    pub(super) fn promise(&self, bytes: u64) -> Result<Promise, Shortage> {
        let promised = self.promised.fetch_add(bytes, Relaxed) + bytes;
        let promise = Promise(self.promised.clone(), bytes);
        let (free_bytes, total_bytes) = space::beneath(&self.directory)
            .map_or((0, 0), |space| (space.free_bytes, space.total_bytes));
        let device = self.device();
        let report = self.report.borrow().clone();
        // A volume that is not watched has no level, and the default reserve.
        let watched = (report.volumes.iter()).find(|volume| Some(volume.device) == device);
        let (level, thresholds) = watched.map_or_else(
            || {
                (
                    Level::Normal,
                    pressure::Reserve::default().derived(total_bytes),
                )
            },
            |volume| (volume.level, volume.thresholds),
        );
        let found = Shortage {
            free_bytes: free_bytes.saturating_sub(promised),
            reserve_bytes: self.bytes.unwrap_or(thresholds.reserve),
            level,
        };
        match level < Level::NewMountsDisabled && found.free_bytes > found.reserve_bytes {
            true => Ok(promise),
            false => Err(found),
        }
    }

    fn device(&self) -> Option<DeviceNumber> {
        self.device.get().copied().or_else(|| {
            let real = (self.directory.ancestors()).find_map(|path| path.canonicalize().ok())?;
            let mounts = MountWatch::open().ok()?.read().ok()?;
            let device = mounts.containing(&real)?.device;
            Some(*self.device.get_or_init(|| device))
        })
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
