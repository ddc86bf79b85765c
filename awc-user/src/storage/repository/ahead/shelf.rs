//! Keeps what was fetched ahead: a bounded number of items, each for a bounded time.

use std::{ops::Range, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::segment::{Segment, covering};
use crate::tenant::TenantId;
use awc_snapshot::PackId;

/// What has not been used by then was a wrong guess.
const LIFETIME: Duration = Duration::from_secs(10);

/// An upload is known by its first pack.
type Key = (TenantId, PackId, Item);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Item {
    /// By number.
    Segment(u64),
    /// Decompressed, by where its frame begins.
    Block(u64),
    /// The very bytes that a `Block` came from, since its segments may be fetched again and differ.
    Frame(u64),
}

impl Item {
    pub(super) fn decoded(start: u64) -> [Self; 2] {
        [Self::Block(start), Self::Frame(start)]
    }
}

pub(super) struct Shelf {
    capacity: u64,
    items: Mutex<LruCache<Key, Segment>>,
}

impl Shelf {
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

    /// The segments that cover `place`, if all are there or coming.
    pub(super) fn holding(
        &self,
        tenant: &TenantId,
        upload: PackId,
        place: &Range<u64>,
    ) -> Option<Vec<Segment>> {
        let get = |number| self.get(&(tenant.clone(), upload, Item::Segment(number)));
        covering(place).map(get).collect()
    }

    /// A new item, for the caller to fill. If there is no room, the one longest unused goes.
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
