//! The slots and memory that running operations hold, in atomics. One word holds every slot count,
//! and a slot is taken by one compare-and-swap on it, so a check of that word cannot go stale.
//!
//! The word also carries the `QUEUED` flag. While the flag is clear, nobody waits and the limit is
//! at the counter, so claims come and go without the queue's lock. No wake-up is lost, because a
//! claim sets the flag before it is checked and a release changes the word last: either the claim
//! sees the whole release, or the release sees the flag and dispatches.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::{
    Gate, Lane, Refusal, TenantKey,
    claim::{Demand, LANES},
    sync::{AtomicU16, AtomicU64, TENANT_CELLS},
};

const COUNT_BITS: usize = 15;
pub(crate) const MAX_SLOTS: u32 = (1 << COUNT_BITS) - 1;
const QUEUED: u64 = 1 << 63;

/// From the low bits up: a count for each lane, then a count of the claims that left a reserve.
#[derive(Clone, Copy)]
pub(crate) struct Slots(u64);

impl Slots {
    #[inline]
    fn one(demand: Demand) -> u64 {
        1 << (COUNT_BITS * demand.lane as usize)
            | u64::from(demand.reserve > 0) << (COUNT_BITS * LANES)
    }

    #[inline]
    fn count(self, field: usize) -> u32 {
        ((self.0 >> (COUNT_BITS * field)) & 0xffff_ffff) as u32 & MAX_SLOTS
    }

    pub(crate) fn in_lane(self, lane: Lane) -> u32 {
        self.count(lane as usize)
    }

    #[inline]
    pub(crate) fn running(self) -> u32 {
        (0..LANES).map(|lane| self.count(lane)).sum()
    }

    #[inline]
    pub(crate) fn is_queued(self) -> bool {
        self.0 & QUEUED != 0
    }
}

pub(crate) struct Usage {
    pub(crate) counter: u32,
    pub(crate) budget: u64,
    slots: AtomicU64,
    bytes: AtomicU64,
    overdrafts: AtomicU64,
    /// The smallest reserve that an admitted claim has left.
    least_reserve: AtomicU16,
    tenants: Box<[AtomicU16]>,
}

impl Usage {
    pub(crate) fn new(counter: u32, budget: u64) -> Self {
        Self {
            counter,
            budget,
            slots: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
            overdrafts: AtomicU64::new(0),
            least_reserve: AtomicU16::new(u16::MAX),
            tenants: (0..TENANT_CELLS).map(|_| AtomicU16::new(0)).collect(),
        }
    }

    /// Takes a slot and the memory and counts the claim for its tenant, or does none of these.
    /// `check` sees the very word that is swapped. After an error the caller must dispatch, because
    /// a slot may have been held for a moment.
    #[inline]
    pub(crate) fn take(
        &self,
        demand: Demand,
        check: impl Fn(Slots) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let one = Slots::one(demand);
        let mut seen = self.slots.load(Acquire);
        loop {
            check(Slots(seen))?;
            let next = seen + one;
            match self.slots.compare_exchange(seen, next, AcqRel, Acquire) {
                Ok(_) => break,
                Err(changed) => seen = changed,
            }
        }
        if let Err(refusal) = self.charge(demand.bytes) {
            self.slots.fetch_sub(one, AcqRel);
            return Err(refusal);
        }
        if let Some(tenant) = demand.tenant {
            self.tenants[tenant.index()].fetch_add(1, Relaxed);
        }
        if demand.reserve > 0 && demand.reserve < self.least_reserve.load(Relaxed) {
            self.least_reserve.fetch_min(demand.reserve, Relaxed);
        }
        Ok(())
    }

    #[inline]
    fn charge(&self, bytes: u64) -> Result<(), Refusal> {
        if bytes > 0 {
            let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.budget);
            let refuse = |used| Refusal::new(Gate::Memory, self.budget, bytes.saturating_add(used));
            let charged = self.bytes.fetch_update(Relaxed, Relaxed, add);
            charged.map_err(refuse)?;
        }
        Ok(())
    }

    /// Charges `bytes` even past the budget. Returns the bytes charged, fewer only on overflow.
    pub(crate) fn grow(&self, bytes: u64) -> u64 {
        let add = |used: u64| Some(used.saturating_add(bytes));
        let (Ok(before) | Err(before)) = self.bytes.fetch_update(Relaxed, Relaxed, add);
        let after = before.saturating_add(bytes);
        if before <= self.budget && after > self.budget {
            self.overdrafts.fetch_add(1, Relaxed);
        }
        after - before
    }

    pub(crate) fn shrink(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    /// Returns the word as it was. The caller must dispatch if [`Slots::is_queued`] holds for it.
    #[inline]
    #[must_use]
    pub(crate) fn release(&self, demand: Demand) -> Slots {
        if let Some(tenant) = demand.tenant {
            self.tenants[tenant.index()].fetch_sub(1, Relaxed);
        }
        if demand.bytes > 0 {
            self.bytes.fetch_sub(demand.bytes, Relaxed);
        }
        Slots(self.slots.fetch_sub(Slots::one(demand), AcqRel))
    }

    /// Called only under the queue's lock.
    pub(crate) fn set_queued(&self, queued: bool) {
        if queued {
            self.slots.fetch_or(QUEUED, AcqRel);
        } else {
            self.slots.fetch_and(!QUEUED, AcqRel);
        }
    }

    /// The slots held by claims that left a reserve, plus that reserve.
    pub(crate) fn held_with_reserve(&self, slots: Slots) -> u32 {
        match (slots.count(LANES), self.least_reserve.load(Relaxed)) {
            (0, _) | (_, u16::MAX) => 0,
            (holders, reserve) => holders + u32::from(reserve),
        }
    }

    pub(crate) fn slots(&self) -> Slots {
        Slots(self.slots.load(Acquire))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn overdrafts(&self) -> u64 {
        self.overdrafts.load(Relaxed)
    }

    pub(crate) fn running_for(&self, tenant: TenantKey) -> u32 {
        self.tenants[tenant.index()].load(Relaxed).into()
    }
}
