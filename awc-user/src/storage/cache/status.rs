//! Reports what the cache holds and has done. A report does no I/O, and its cost does not depend on
//! the number of objects.

use std::{iter::Sum, ops::AddAssign};

use super::{Segment, Shared, tenants::Tenant};
use crate::{storage::fetch::lock, tenant::TenantId};

#[derive(Clone, Debug, Default)]
pub(crate) struct Status {
    /// Until this is true the figures cover only the files found so far.
    pub reconciled: bool,
    /// Why nothing is being installed.
    pub scan_error: Option<String>,
    /// Why the index is not being saved.
    pub index_error: Option<String>,
    pub tenants: Vec<TenantStatus>,
}

#[derive(Clone, Debug)]
pub(crate) struct TenantStatus {
    pub tenant: TenantId,
    /// All bytes that count towards `cache.max_bytes`: the segments, the files that are being
    /// installed or deleted, the quarantine and the tenant's directory.
    pub allocated_bytes: u64,
    /// The bytes of evicted files that a reader still has open.
    #[cfg(test)]
    pub closing_bytes: u64,
    pub quarantined_bytes: u64,
    #[cfg(test)]
    pub memory_bytes: u64,
    #[cfg(test)]
    pub tombstones: u64,
    pub pins: Vec<Pin>,
    pub counters: Counters,
    segments: [Usage; 4],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pin {
    pub name: String,
    /// The size of all the pin's objects, cached or not.
    pub size: Usage,
}

/// Totals for one tenant since the cache was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    pub memory_hits: u64,
    /// Loads from disk, each of which may serve several reads.
    pub disk_hits: u64,
    /// Reads that needed the store, whether they led a fetch or shared one.
    pub misses: u64,
    pub failed_reads: u64,
    pub fetched: Usage,
    pub written_bytes: u64,
    /// Objects that were fetched but could not be written to disk.
    pub not_cached: u64,
    pub evicted: Usage,
    /// Cached files that failed their hash.
    pub corrupt: u64,
    /// Fetches and prefetches that the volume's level forbade.
    pub pressure_refused: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub objects: u64,
    pub bytes: u64,
}

impl Status {
    pub(super) fn of(cache: &Shared) -> Self {
        let tenants = cache.tenants.all();
        Self {
            reconciled: cache.is_reconciled(),
            scan_error: cache.scan_error.get().cloned(),
            index_error: lock(&cache.index_error).clone(),
            tenants: Vec::from_iter(tenants.iter().map(|tenant| TenantStatus::of(tenant))),
        }
    }

    pub(crate) fn segment(&self, segment: Segment) -> Usage {
        let tenants = self.tenants.iter();
        tenants.map(|tenant| tenant.segment(segment)).sum()
    }

    pub(super) fn evictable(&self) -> Usage {
        let unpinned = [Segment::OneHit, Segment::Hot, Segment::Metadata].into_iter();
        unpinned.map(|segment| self.segment(segment)).sum()
    }

    /// The bytes that eviction could free: the unpinned objects and the quarantine.
    pub(crate) fn reclaimable_bytes(&self) -> u64 {
        let quarantined = self.tenants.iter().map(|tenant| tenant.quarantined_bytes);
        self.evictable().bytes + quarantined.sum::<u64>()
    }

    pub(crate) fn allocated_bytes(&self) -> u64 {
        let tenants = self.tenants.iter();
        tenants.map(|tenant| tenant.allocated_bytes).sum()
    }
}

impl TenantStatus {
    fn of(tenant: &Tenant) -> Self {
        let locked = tenant.lock();
        Self {
            tenant: tenant.id.clone(),
            allocated_bytes: locked.index.allocated_bytes(),
            #[cfg(test)]
            closing_bytes: locked.index.closing_bytes(),
            quarantined_bytes: locked.index.quarantined_bytes(),
            #[cfg(test)]
            memory_bytes: locked.memory.bytes(),
            #[cfg(test)]
            tombstones: locked.index.totals.tombstones,
            pins: locked.pins.clone(),
            counters: locked.counters,
            segments: locked.index.totals.segments,
        }
    }

    pub(crate) fn segment(&self, segment: Segment) -> Usage {
        self.segments[segment as usize]
    }
}

impl Usage {
    pub(super) fn one(bytes: u64) -> Self {
        Self { objects: 1, bytes }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.objects += other.objects;
        self.bytes += other.bytes;
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        let mut total = Self::default();
        usages.for_each(|usage| total += usage);
        total
    }
}
