//! The right to change the cache's files, and the removals made with it. Only its holder adds to
//! the bytes allocated, so room that it has found stays found. Nothing here needs a free byte or SQLite.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::MutexGuard;

use super::entry::{IN_USE, Stamp};
use super::eviction::{self, Goal};
use super::files::{self, CORRUPT};
use super::index::Index;
use super::object::Hash;
use super::tenants::Tenant;
use super::{Shared, Usage};
use crate::storage::fetch::lock;
use crate::tenant::TenantId;

#[derive(Default)]
pub(super) struct State {
    /// The size of each pinned object, whether or not it is here yet.
    pub pinned: HashMap<TenantId, BTreeMap<Hash, u32>>,
}

pub(super) struct Keeper<'c> {
    pub cache: &'c Shared,
    pub state: MutexGuard<'c, State>,
}

/// Why objects go, which decides what their tombstones remember.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reason {
    Room,
    Pressure,
}

impl<'c> Keeper<'c> {
    pub(super) fn of(cache: &'c Shared) -> Self {
        Self {
            cache,
            state: lock(&cache.keeper),
        }
    }

    pub(super) fn allocated_bytes(&self) -> u64 {
        self.cache.tenants.sum(Index::allocated_bytes)
            + files::allocated_at(&self.cache.files.objects())
    }

    pub(super) fn is_pinned(&self, tenant: &Tenant, hash: &Hash) -> bool {
        (self.state.pinned.get(&tenant.id)).is_some_and(|pinned| pinned.contains_key(hash))
    }

    /// Goes by free bytes and not by the level, which a stall can raise: eviction cures no stall.
    pub(super) fn reclaim(&mut self, now: Stamp) -> io::Result<Usage> {
        let (cache, pressure) = (self.cache, self.cache.pressure());
        let mut gone = Usage::default();
        let short_of = |level: u64| {
            let free = cache.files.space()?.free_bytes + cache.tenants.sum(Index::closing_bytes);
            io::Result::Ok(level.saturating_add(1).saturating_sub(free))
        };
        if short_of(pressure.target_free_bytes)? > 0 {
            gone += self.empty_quarantine(Stamp::MAX);
        }
        let sparing = Some(now.saturating_sub(IN_USE));
        for (level, spare_since) in [
            (pressure.target_free_bytes, sparing),
            (pressure.reserve_bytes, None),
        ] {
            let goal = Goal {
                bytes: short_of(level)?,
                extra_bytes: 0,
                spare_since,
            };
            gone += self.evict(goal, Reason::Pressure);
        }
        Ok(gone)
    }

    pub(super) fn evict(&mut self, goal: Goal, reason: Reason) -> Usage {
        let tenants = self.cache.tenants.all();
        let index = tenants.iter().enumerate().flat_map(|(number, tenant)| {
            tenant
                .entries()
                .map(move |(hash, entry)| ((number, hash), entry))
        });
        let mut gone = Usage::default();
        for victim in eviction::select(index, goal) {
            let (tenant, hash) = (&tenants[victim.key.0], &victim.key.1);
            let entry = tenant.lock().index.get(hash);
            if entry.is_some_and(|entry| entry.earned != victim.segment) {
                continue;
            }
            // Unlink first: whoever has the file open by then has already said so.
            if let Err(error) = files::remove(&self.cache.files.object(&tenant.id, hash)) {
                tracing::warn!(%error, "cannot evict from the cache");
                continue;
            }
            let mut held = tenant.lock();
            held.index.bury(hash, reason == Reason::Pressure);
            held.counters.evicted += Usage::one(victim.bytes);
            gone += Usage::one(victim.bytes);
        }
        gone
    }

    pub(super) fn empty_quarantine(&mut self, before: Stamp) -> Usage {
        let mut gone = Usage::default();
        for tenant in self.cache.tenants.all() {
            let quarantined = tenant.lock().index.quarantined.clone();
            for (hash, file) in quarantined {
                if file.since < before && self.release(&tenant, &hash).is_ok() {
                    gone += Usage::one(file.bytes);
                }
            }
        }
        gone
    }

    /// Deletes an object's quarantined copy.
    pub(super) fn release(&mut self, tenant: &Tenant, hash: &Hash) -> io::Result<()> {
        files::remove(
            &self
                .cache
                .files
                .object(&tenant.id, hash)
                .with_extension(CORRUPT),
        )?;
        let index = &mut tenant.lock().index;
        if let Some(file) = index.quarantined.remove(hash) {
            index.unlinked(hash, file.bytes);
        }
        Ok(())
    }
}
