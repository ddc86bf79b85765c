//! One tenant's verified objects in memory, so that the many reads of one cost a single hash.

use bytes::Bytes;
use lru::LruCache;

use super::entry::Stamp;
use super::object::Hash;

/// The least that an object is charged, which bounds their number too.
const LEAST_BYTES: usize = 1024;

pub(super) struct Memory {
    objects: LruCache<Hash, (Bytes, Stamp)>,
    bytes: u64,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            objects: LruCache::unbounded(),
            bytes: 0,
        }
    }
}

impl Memory {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&mut self, hash: &Hash, now: Stamp) -> Option<Bytes> {
        let (bytes, used) = self.objects.get_mut(hash)?;
        *used = now;
        Some(bytes.clone())
    }

    pub(super) fn insert(&mut self, hash: Hash, bytes: &Bytes, now: Stamp) {
        self.bytes += charge(bytes);
        if let Some((old, _)) = self.objects.put(hash, (bytes.clone(), now)) {
            self.bytes -= charge(&old);
        }
    }

    /// Gives up the object longest unused, if that was before `time`, to be freed outside the lock.
    pub(super) fn pop_before(&mut self, time: Stamp) -> Option<Bytes> {
        self.objects
            .peek_lru()
            .filter(|(_, (_, used))| *used < time)?;
        let (_, (bytes, _)) = self.objects.pop_lru()?;
        self.bytes -= charge(&bytes);
        Some(bytes)
    }
}

pub(super) fn charge(bytes: &Bytes) -> u64 {
    bytes.len().max(LEAST_BYTES) as u64
}
