//! Holds what was read ahead: a bounded number of buffers, each for a bounded time.

use std::{ops::Range, sync::Arc, time::Duration};

use awc_snapshot::PackId;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::segment::{Segment, covering};
use crate::tenant::TenantId;

/// A buffer that has not been used within this time was a wrong guess.
const LIFETIME: Duration = Duration::from_secs(10);

/// The `PackId` is that of the upload's first pack.
type Key = (TenantId, PackId, BufferId);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum BufferId {
    /// A segment, by its number.
    Segment(u64),
    /// A decompressed block, by the offset of its frame.
    Block(u64),
    /// The exact bytes that a `Block` came from. Its segments may be fetched again and differ.
    Frame(u64),
}

impl BufferId {
    pub(super) fn decoded(start: u64) -> [Self; 2] {
        [Self::Block(start), Self::Frame(start)]
    }
}

pub(super) struct Buffers {
    capacity: u64,
    items: Mutex<LruCache<Key, Segment>>,
}

impl Buffers {
    pub(super) fn new(capacity: u64) -> Self {
        let items = Mutex::new(LruCache::unbounded());
        Self { capacity, items }
    }

    pub(super) fn len(&self) -> u64 {
        self.items.lock().len() as u64
    }

    pub(super) fn get(&self, key: &Key) -> Option<Segment> {
        self.items.lock().get(key).cloned()
    }

    pub(super) fn take(&self, key: &Key) -> Option<Segment> {
        self.items.lock().pop(key)
    }

    /// The segments that cover `range`, if all of them have been requested.
    pub(super) fn holding(
        &self,
        tenant: &TenantId,
        upload: PackId,
        range: &Range<u64>,
    ) -> Option<Vec<Segment>> {
        let get = |number| self.get(&(tenant.clone(), upload, BufferId::Segment(number)));
        covering(range).map(get).collect()
    }

    /// Adds an empty buffer for the caller to fill, and evicts the least recently used one if full.
    pub(super) fn add(self: &Arc<Self>, key: Key) -> Segment {
        let (item, mut items) = (Segment::default(), self.items.lock());
        items.put(key.clone(), item.clone());
        if items.len() as u64 > self.capacity {
            items.pop_lru();
        }
        let (this, ours) = (self.clone(), Arc::downgrade(&item));
        tokio::spawn(async move {
            sleep(LIFETIME).await;
            let mut items = this.items.lock();
            if (items.peek(&key)).is_some_and(|kept| Arc::as_ptr(kept) == ours.as_ptr()) {
                items.pop(&key);
            }
        });
        item
    }
}
