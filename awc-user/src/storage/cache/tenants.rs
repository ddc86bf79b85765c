//! Each tenant's part of the cache, behind its own lock. Only the budgets are shared.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter;
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::entry::{Entry, Stamp};
use super::index::Index;
use super::memory::Memory;
use super::object::Hash;
use super::{Counters, Error, Pin};
use crate::storage::fetch::{Flights, lock};
use crate::tenant::TenantId;

/// Each load from disk takes a thread and an object's worth of memory.
const CONCURRENT_LOADS: usize = 8;
/// Entries copied in one hold of the lock.
const STRIDE: usize = 512;

pub(super) struct Tenants {
    all: RwLock<BTreeMap<TenantId, Arc<Tenant>>>,
    memory_budget: u64,
}

pub(super) struct Tenant {
    pub id: TenantId,
    pub loads: Flights<(Hash, u32), Option<Bytes>>,
    pub load_slots: Arc<Semaphore>,
    pub fetches: Flights<(Hash, u32), Result<Bytes, Error>, Error>,
    /// A copy of the memory tier's size, which others read without the lock.
    memory_bytes: AtomicU64,
    holdings: Mutex<Holdings>,
}

#[derive(Default)]
pub(super) struct Holdings {
    pub index: Index,
    pub memory: Memory,
    /// Verified and waiting to be written. Reads are served from here meanwhile.
    pub arriving: HashMap<Hash, Bytes>,
    /// Files that failed a load and are waiting for the keeper.
    pub suspects: HashSet<Hash>,
    pub pins: Vec<Pin>,
    pub counters: Counters,
}

impl Tenants {
    pub(super) fn new(memory_budget: u64) -> Self {
        Self {
            all: RwLock::default(),
            memory_budget,
        }
    }

    pub(super) fn get(&self, id: &TenantId) -> Arc<Tenant> {
        let mut all = self.all.write().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(all.entry(id.clone()).or_insert_with(|| {
            Arc::new(Tenant {
                id: id.clone(),
                loads: Flights::default(),
                load_slots: Arc::new(Semaphore::new(CONCURRENT_LOADS)),
                fetches: Flights::default(),
                memory_bytes: AtomicU64::new(0),
                holdings: Mutex::default(),
            })
        }))
    }

    pub(super) fn all(&self) -> Vec<Arc<Tenant>> {
        let all = self.all.read().unwrap_or_else(PoisonError::into_inner);
        all.values().cloned().collect()
    }

    pub(super) fn sum(&self, amount: impl Fn(&Index) -> u64) -> u64 {
        self.all()
            .iter()
            .map(|tenant| amount(&tenant.lock().index))
            .sum()
    }

    /// Keeps `bytes` in memory, at the cost of whichever tenant has most there.
    pub(super) fn remember(&self, tenant: &Tenant, hash: Hash, bytes: &Bytes, now: Stamp) {
        tenant.with_memory(|memory| memory.insert(hash, bytes, now));
        let all = self.all();
        let held = |tenant: &&Arc<Tenant>| tenant.memory_bytes.load(Relaxed);
        while all.iter().map(|tenant| held(&tenant)).sum::<u64>() > self.memory_budget
            && let Some(largest) = all.iter().max_by_key(held)
        {
            largest.forget_one(Stamp::MAX);
        }
    }
}

impl Tenant {
    pub(super) fn lock(&self) -> MutexGuard<'_, Holdings> {
        lock(&self.holdings)
    }

    /// Copies of the entries. The lock is not held between items.
    pub(super) fn entries(&self) -> impl Iterator<Item = (Hash, Entry)> {
        let mut start = Bound::Unbounded;
        let strides = iter::from_fn(move || {
            let stride: Vec<_> = self.lock().index.after(start).take(STRIDE).collect();
            start = Bound::Excluded(stride.last()?.0);
            Some(stride)
        });
        strides.flatten()
    }

    /// Drops from memory what has not been read since `time`.
    pub(super) fn forget_before(&self, time: Stamp) {
        while self.forget_one(time) {}
    }

    fn forget_one(&self, before: Stamp) -> bool {
        self.with_memory(|memory| memory.pop_before(before))
            .is_some()
    }

    fn with_memory<T>(&self, change: impl FnOnce(&mut Memory) -> T) -> T {
        let memory = &mut self.lock().memory;
        let result = change(memory);
        self.memory_bytes.store(memory.bytes(), Relaxed);
        result
    }
}

/// Taken before an object's file is opened, and dropped after it is closed.
pub(super) struct Opening<'t>(&'t Tenant, Hash);

impl<'t> Opening<'t> {
    pub(super) fn new(tenant: &'t Tenant, hash: Hash) -> Self {
        tenant.lock().index.opened(hash);
        Self(tenant, hash)
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.0.lock().index.closed(&self.1);
    }
}
