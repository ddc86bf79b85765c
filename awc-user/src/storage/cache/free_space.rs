//! Frees cache space for another write, such as a checkpoint. Eviction blocks while the disk hangs.

use std::{
    fs::File,
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use super::{
    Cache, Shared, Status, Usage,
    disk_writer::{DiskWriter, EvictionReason},
    entry::Micros,
    eviction::EvictionGoal,
    index::Index,
};

/// How long an eviction just after the start waits for the cache's files to be counted.
const COUNTING_WAIT: Duration = Duration::from_secs(5);
/// How long an eviction waits for the filesystem to report deleted files as free space.
const FREEING_WAIT: Duration = Duration::from_secs(2);
/// After this much of that wait, the filesystem is synced.
const SYNC_AFTER: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(5);
/// One round of eviction may not be enough, because others write meanwhile and a deleted file may
/// free less than its size.
const ROUNDS: usize = 4;

/// Free bytes and inodes on the cache's volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FreeSpace {
    pub bytes: u64,
    pub inodes: u64,
}

/// Bytes that the cache leaves free on top of the reserve, until this is dropped.
pub(crate) struct KeptFree(Arc<Shared>, u64);

impl Drop for KeptFree {
    fn drop(&mut self) {
        self.0.kept_free_bytes.fetch_sub(self.1, Relaxed);
    }
}

impl Cache {
    /// Keeps installs from taking `bytes` that another write has been promised.
    pub(crate) fn keep_free(&self, bytes: u64) -> KeptFree {
        self.shared.kept_free_bytes.fetch_add(bytes, Relaxed);
        KeptFree(Arc::clone(&self.shared), bytes)
    }

    /// Evicts until the volume has `wanted` free, and returns what was evicted. If evicting every
    /// unpinned object would not be enough, it evicts nothing.
    pub(crate) fn evict_until_free(&self, wanted: FreeSpace) -> io::Result<Usage> {
        let began = Instant::now();
        while !self.shared.is_reconciled() {
            if began.elapsed() > COUNTING_WAIT {
                return Err(io::Error::other("the cache is still counting its files"));
            }
            thread::sleep(POLL);
        }
        DiskWriter::of(&self.shared).evict_until_free(wanted)
    }
}

impl DiskWriter<'_> {
    fn evict_until_free(&mut self, wanted: FreeSpace) -> io::Result<Usage> {
        let mut freed = Usage::default();
        for _ in 0..ROUNDS {
            let (lacking, evictable) = (self.lacking(wanted)?, Status::of(self.cache).evictable());
            let quarantined = self.cache.tenants.sum(Index::quarantined_bytes);
            if lacking == FreeSpace::default()
                || lacking.bytes > evictable.bytes + quarantined
                || lacking.inodes > evictable.objects
            {
                break;
            }
            let emptied = self.empty_quarantine(Micros::MAX);
            let mean_bytes = evictable.bytes.div_ceil(evictable.objects.max(1));
            let goal = EvictionGoal {
                bytes: (lacking.bytes.saturating_sub(emptied.bytes))
                    .max(lacking.inodes * mean_bytes),
                ..EvictionGoal::default()
            };
            freed += emptied;
            freed += self.evict(goal, EvictionReason::Pressure);
            self.wait_until_freed(wanted)?;
        }
        Ok(freed)
    }

    fn lacking(&self, wanted: FreeSpace) -> io::Result<FreeSpace> {
        let space = self.cache.files.space()?;
        Ok(FreeSpace {
            bytes: wanted.bytes.saturating_sub(space.free_bytes),
            inodes: (space.free_inodes).map_or(0, |free| wanted.inodes.saturating_sub(free)),
        })
    }

    /// XFS frees a deleted file in the background, and btrfs at its next commit. A sync forces that
    /// commit, but also writes out every tenant's dirty pages, so it is the last resort.
    fn wait_until_freed(&self, wanted: FreeSpace) -> io::Result<()> {
        let (began, mut is_synced) = (Instant::now(), false);
        while self.lacking(wanted)?.bytes > 0 && began.elapsed() < FREEING_WAIT {
            if !is_synced && began.elapsed() > SYNC_AFTER {
                rustix::fs::syncfs(File::open(self.cache.files.root())?)?;
                is_synced = true;
            }
            thread::sleep(POLL);
        }
        Ok(())
    }
}
