//! The check that new work passes before it takes space: the volume's level, and its free bytes now.
//! Work is refused only if evicting the cache on the same volume would not make room for it.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use tokio::sync::{SetOnce, watch};

use crate::{
    disks::pressure::{self, Cause, Level, Report, Thresholds, clear_of},
    storage::cache::{Cache, KeptFree, Room},
};
use awc_sys::{block::DeviceNumber, mounts::MountWatch, space};
use awc_text::Bytes;

/// How long a check that has evicted waits for the level to fall: the default `relax_after`, and
/// time for the readings before and after it.
const FALLING_WAIT: Duration = Duration::from_secs(8);
const FALLING_POLL: Duration = Duration::from_millis(20);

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
    directory: Directory,
    /// Unset, it is the volume's own reserve.
    bytes: Option<u64>,
    report: watch::Receiver<Arc<Report>>,
    promised: Arc<AtomicU64>,
    cache: Arc<SetOnce<Cache>>,
    cache_directory: Directory,
}

/// Bytes that were admitted and may not have reached the disk. Other checks count them as taken,
/// and so does the cache.
pub(super) struct Promise {
    promised: Arc<AtomicU64>,
    bytes: u64,
    _kept_free: Option<KeptFree>,
}

/// The volume as one check found it.
struct Reading {
    figures: Shortage,
    thresholds: Thresholds,
    cause: Option<Cause>,
}

impl Reserve {
    /// `cache` is the one in `cache_directory`, once it is open.
    pub(super) fn new(
        directory: &Path,
        bytes: Option<u64>,
        report: watch::Receiver<Arc<Report>>,
        cache: Arc<SetOnce<Cache>>,
        cache_directory: &Path,
    ) -> Self {
        Self {
            directory: Directory::new(directory),
            bytes,
            report,
            promised: Arc::default(),
            cache,
            cache_directory: Directory::new(cache_directory),
        }
    }

    /// Blocks for as long as the filesystem hangs.
    pub(crate) fn check(&self) -> Result<(), Shortage> {
        self.admit(0, FALLING_WAIT).map(drop)
    }

    /// Admits a write of `bytes`. Blocks likewise, but does not wait for the level to fall, because
    /// a workspace may be frozen meanwhile.
    pub(super) fn promise(&self, bytes: u64) -> Result<Promise, Shortage> {
        self.admit(bytes, Duration::ZERO)
    }

    fn admit(&self, bytes: u64, falling_wait: Duration) -> Result<Promise, Shortage> {
        let cache = self.cache_on_volume();
        let promised = self.promised.fetch_add(bytes, Relaxed) + bytes;
        let promise = Promise {
            promised: self.promised.clone(),
            bytes,
            _kept_free: cache.map(|cache| cache.keep_free(bytes)),
        };
        let mut reading = self.read(promised);
        if let Some(cache) = cache {
            for room in reading.eviction_goals() {
                let _kept_free =
                    cache.keep_free(room.bytes.saturating_sub(reading.thresholds.reserve));
                let bytes = room.bytes.saturating_add(promised);
                let has_evicted = evict(cache, Room { bytes, ..room });
                let began = Instant::now();
                reading = self.read(promised);
                while has_evicted && reading.is_level_too_high() && began.elapsed() < falling_wait {
                    thread::sleep(FALLING_POLL);
                    reading = self.read(promised);
                }
                if reading.admits() {
                    break;
                }
            }
        }
        match reading.admits() {
            true => Ok(promise),
            false => Err(reading.figures),
        }
    }

    fn read(&self, promised: u64) -> Reading {
        let (free_bytes, total_bytes) = space::beneath(&self.directory.path)
            .map_or((0, 0), |space| (space.free_bytes, space.total_bytes));
        let device = self.directory.device();
        let report = self.report.borrow().clone();
        // A volume that is not watched has no level, and the default reserve.
        let watched = (report.volumes.iter()).find(|volume| Some(volume.device) == device);
        let thresholds = watched.map_or_else(
            || pressure::Reserve::default().derived(total_bytes),
            |volume| volume.thresholds,
        );
        Reading {
            figures: Shortage {
                free_bytes: free_bytes.saturating_sub(promised),
                reserve_bytes: self.bytes.unwrap_or(thresholds.reserve),
                level: watched.map_or(Level::Normal, |volume| volume.level),
            },
            thresholds,
            cause: watched.and_then(|volume| volume.cause),
        }
    }

    fn cache_on_volume(&self) -> Option<&Cache> {
        let cache = self.cache.get()?;
        (self.directory.device()? == self.cache_directory.device()?).then_some(cache)
    }
}

/// Returns whether anything was evicted.
fn evict(cache: &Cache, wanted: Room) -> bool {
    match cache.evict_until_free(wanted) {
        Ok(gone) if gone.objects > 0 => {
            let (objects, bytes) = (gone.objects, gone.bytes);
            tracing::info!(objects, bytes, "evicted from the cache to admit a write");
            true
        }
        Ok(_) => false,
        Err(error) => {
            tracing::warn!(%error, "cannot evict from the cache to admit a write");
            false
        }
    }
}

impl Reading {
    fn is_level_too_high(&self) -> bool {
        self.figures.level >= Level::NewMountsDisabled
    }

    fn admits(&self) -> bool {
        !self.is_level_too_high() && self.figures.free_bytes > self.figures.reserve_bytes
    }

    /// What should be free after the write, in order of preference. It is empty if the write needs
    /// no eviction, or if eviction would not help.
    fn eviction_goals(&self) -> Vec<Room> {
        let level_3 = self.thresholds.bytes[2];
        let above_reserve = self.figures.reserve_bytes.saturating_add(1);
        let room = |bytes, inodes| Room { bytes, inodes };
        // Reaching level 3 would refuse the rest of the same upload.
        let clear = above_reserve.max(clear_of(level_3).saturating_add(1));
        match (self.is_level_too_high(), self.cause) {
            (false, _) if self.admits() && self.figures.free_bytes > level_3 => Vec::new(),
            (false, _) => vec![room(clear, 0), room(above_reserve, 0)],
            (true, Some(Cause::FreeBytes(..))) => vec![room(clear, 0)],
            (true, Some(Cause::FreeInodes(_, floor))) => vec![room(clear, clear_of(floor) + 1)],
            // Eviction cures no stall.
            (true, _) => Vec::new(),
        }
    }
}

/// A directory, which need not exist yet.
#[derive(Clone)]
struct Directory {
    path: PathBuf,
    /// Found at the first check, because finding it can block.
    device: OnceLock<DeviceNumber>,
}

impl Directory {
    fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            device: OnceLock::new(),
        }
    }

    fn device(&self) -> Option<DeviceNumber> {
        self.device.get().copied().or_else(|| {
            let real = (self.path.ancestors()).find_map(|path| path.canonicalize().ok())?;
            let mounts = MountWatch::open().ok()?.read().ok()?;
            let device = mounts.containing(&real)?.device;
            Some(*self.device.get_or_init(|| device))
        })
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.promised.fetch_sub(self.bytes, Relaxed);
    }
}
