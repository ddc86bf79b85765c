//! One tenant's verified objects in memory, so that many reads of an object hash it only once.

use bytes::Bytes;
use lru::LruCache;

use super::{entry::Micros, object::Hash};

/// Each object counts as at least this many bytes, which also bounds the number of objects.
const MIN_CHARGE_BYTES: usize = 1024;

pub(super) struct MemoryTier {
    objects: LruCache<Hash, (Bytes, Micros)>,
    bytes: u64,
}

impl Default for MemoryTier {
    fn default() -> Self {
        Self {
            objects: LruCache::unbounded(),
            bytes: 0,
        }
    }
}

impl MemoryTier {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn get(&mut self, hash: &Hash, now: Micros) -> Option<Bytes> {
        let (bytes, last_used) = self.objects.get_mut(hash)?;
        *last_used = now;
        Some(bytes.clone())
    }

    pub(super) fn insert(&mut self, hash: Hash, bytes: &Bytes, now: Micros) {
        self.bytes += charge(bytes);
        if let Some((old, _)) = self.objects.put(hash, (bytes.clone(), now)) {
            self.bytes -= charge(&old);
        }
    }

    /// Removes the least recently used object, if it was last used before `time`. The object is
    /// returned so that the caller can free it outside the lock.
    pub(super) fn pop_before(&mut self, time: Micros) -> Option<Bytes> {
        let oldest = self.objects.peek_lru();
        oldest.filter(|(_, (_, last_used))| *last_used < time)?;
        let (_, (bytes, _)) = self.objects.pop_lru()?;
        self.bytes -= charge(&bytes);
        Some(bytes)
    }
}

pub(super) fn charge(bytes: &Bytes) -> u64 {
    bytes.len().max(MIN_CHARGE_BYTES) as u64
}
