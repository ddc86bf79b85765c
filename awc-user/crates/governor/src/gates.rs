//! The checks that a claim must pass, in order: concurrency (with the reserve and the tenant's
//! share), lane and memory. The gates change nothing: [`Usage::take`] takes what they allow.

use crate::{
    Gate, Lane, Refusal,
    claim::{Demand, LANES},
    sync::TENANT_CELLS,
    usage::{Slots, Usage},
};

/// Whether `demand` fits under `limit` and still leaves its reserve.
#[inline]
pub(crate) fn concurrency(slots: Slots, limit: u32, demand: Demand) -> Result<(), Refusal> {
    let running = slots.running();
    let usable = limit.saturating_sub(demand.reserve.into());
    if running < usable {
        Ok(())
    } else if running >= limit && usable > 0 {
        Err(Refusal::new(Gate::Concurrency, limit, running))
    } else {
        Err(Refusal::new(Gate::Reserve, usable, running).permanent_if(usable == 0))
    }
}

/// How many claims are parked, by lane and by tenant.
pub(crate) struct Waiting {
    pub(crate) by_lane: [u32; LANES],
    pub(crate) by_tenant: Box<[u16]>,
    tenants: u32,
}

impl Waiting {
    pub(crate) fn new() -> Self {
        Self {
            by_lane: [0; LANES],
            by_tenant: vec![0; TENANT_CELLS].into(),
            tenants: 0,
        }
    }

    pub(crate) fn total(&self) -> u32 {
        self.by_lane.iter().sum()
    }

    pub(crate) fn add(&mut self, demand: Demand) {
        self.by_lane[demand.lane as usize] += 1;
        if let Some(tenant) = demand.tenant {
            let count = &mut self.by_tenant[tenant.index()];
            self.tenants += u32::from(*count == 0);
            *count += 1;
        }
    }

    pub(crate) fn remove(&mut self, demand: Demand) {
        self.by_lane[demand.lane as usize] -= 1;
        if let Some(tenant) = demand.tenant {
            let count = &mut self.by_tenant[tenant.index()];
            *count -= 1;
            self.tenants -= u32::from(*count == 0);
        }
    }
}

/// What is held back for the parked claims, as of one pass over the queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct HeldBack {
    /// For each lane, the number of its waiters that the concurrency gates would admit.
    ready: [u32; LANES],
    /// The `ready` waiters that leave no reserve. Only they may hold back a reserved slot.
    ready_for_reserve: [u32; LANES],
    /// The bytes claimed by the oldest waiter that lacks only memory. Later claims queue behind
    /// that waiter, or small claims would keep a large one out for ever.
    pub(crate) bytes: u64,
}

pub(crate) struct Gates<'a> {
    pub(crate) usage: &'a Usage,
    pub(crate) waiting: &'a Waiting,
    pub(crate) limit: u32,
}

impl Gates<'_> {
    pub(crate) fn held_back_for(&self, waiters: impl Iterator<Item = Demand>) -> HeldBack {
        let (slots, mut held_back) = (self.usage.slots(), HeldBack::default());
        for demand in waiters.filter(|&demand| self.usable(slots, demand).is_ok()) {
            held_back.ready[demand.lane as usize] += 1;
            held_back.ready_for_reserve[demand.lane as usize] += u32::from(demand.reserve == 0);
        }
        held_back
    }

    /// Takes `demand` if it passes every gate. An `overdue` demand skips the lane gate.
    pub(crate) fn take(
        &self,
        demand: Demand,
        held_back: &HeldBack,
        overdue: bool,
    ) -> Result<(), Refusal> {
        self.usage.take(demand, |slots| {
            let usable = self.usable(slots, demand)?;
            if !overdue {
                self.lane(slots, demand, usable, held_back)?;
            }
            self.memory(demand, held_back)
        })
    }

    /// Applies the concurrency gates, and returns how many slots claims like this one may fill.
    fn usable(&self, slots: Slots, demand: Demand) -> Result<u32, Refusal> {
        // A lower limit must not take back the reserve that running claims have left, and must
        // leave at least one slot outside the reserve.
        let least = match demand.reserve {
            0 => self.usage.held_with_reserve(slots),
            reserve => u32::from(reserve) + 1,
        };
        let limit = self.limit.max(least).min(self.usage.counter);
        concurrency(slots, limit, demand)?;
        let usable = limit - u32::from(demand.reserve);
        self.share(demand, usable)?;
        Ok(usable)
    }

    /// Shares are rounded up, so that no slot stays idle while every waiting tenant has its share.
    fn share(&self, demand: Demand, usable: u32) -> Result<(), Refusal> {
        let Some(tenant) = demand.tenant else {
            return Ok(());
        };
        let others = self.waiting.tenants - u32::from(self.waiting.by_tenant[tenant.index()] > 0);
        let (share, running) = (usable.div_ceil(others + 1), self.usage.running_for(tenant));
        if others > 0 && running >= share {
            return Err(Refusal::new(Gate::TenantShare, share, running));
        }
        Ok(())
    }

    /// A lane's running claims count towards its floor, or a busy lane would hold back every free
    /// slot. A lane below its own floor is not held back, or two such lanes would block each other.
    fn lane(
        &self,
        slots: Slots,
        demand: Demand,
        usable: u32,
        held_back: &HeldBack,
    ) -> Result<(), Refusal> {
        let short = |lane: Lane| lane.floor(self.limit).saturating_sub(slots.in_lane(lane));
        if short(demand.lane) > 0 {
            return Ok(());
        }
        let ready = match demand.reserve {
            0 => held_back.ready_for_reserve,
            _ => held_back.ready,
        };
        let held = Lane::ALL.iter().map(|&l| short(l).min(ready[l as usize]));
        let open = usable.saturating_sub(held.sum());
        if slots.running() >= open {
            return Err(Refusal::new(Gate::Lane, open, slots.running()));
        }
        Ok(())
    }

    fn memory(&self, demand: Demand, held_back: &HeldBack) -> Result<(), Refusal> {
        let wanted = demand.bytes.saturating_add(held_back.bytes);
        let wanted = wanted.saturating_add(self.usage.bytes());
        if demand.bytes > 0 && wanted > self.usage.budget {
            return Err(Refusal::new(Gate::Memory, self.usage.budget, wanted));
        }
        Ok(())
    }
}
