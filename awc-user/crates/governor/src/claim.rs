//! What an operation asks for. Everything here is plain data: nothing is held until admission.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An operation's class. Each lane has its own wait target and its own floor of slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// Calls that are answered from memory. The lane's floor is 1/8 of the limit, rounded down.
    Cheap,
    /// Reads. The lane's floor is a quarter of the limit, rounded down.
    Read,
    /// Mutations. The lane has no floor.
    Write,
}

pub(crate) const LANES: usize = Lane::ALL.len();

impl Lane {
    /// Every lane.
    pub const ALL: &[Self] = &[Self::Cheap, Self::Read, Self::Write];

    /// A stable name, fit for a metric label.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cheap => "cheap",
            Self::Read => "read",
            Self::Write => "write",
        }
    }

    pub(crate) const fn floor(self, limit: u32) -> u32 {
        match self {
            Self::Cheap => limit / 8,
            Self::Read => limit / 4,
            Self::Write => 0,
        }
    }
}

/// Tells tenants apart. The caller numbers them; every value is valid and needs no registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TenantKey(u16);

impl TenantKey {
    /// The key of tenant `number`.
    pub const fn new(number: u16) -> Self {
        Self(number)
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }
}

/// A number of slots that some claims leave free for the others, and the count of the refusals
/// this has caused. The caller owns it; see [`Claim::leaving`].
#[derive(Debug)]
pub struct Reserve {
    slots: u16,
    refusals: AtomicU64,
}

impl Reserve {
    /// A reserve of the last `slots` slots. Keep it below `max_concurrency`, or claims that leave
    /// it can never be admitted.
    pub const fn new(slots: u16) -> Self {
        Self {
            slots,
            refusals: AtomicU64::new(0),
        }
    }

    /// The number of slots that this reserve keeps free.
    pub const fn slots(&self) -> u16 {
        self.slots
    }

    /// Final refusals at [`Gate::Reserve`](crate::Gate::Reserve) so far.
    pub fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }
}

/// A request for one slot in a lane, and optionally some memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Claim<'r> {
    lane: Lane,
    tenant: Option<TenantKey>,
    bytes: u64,
    reserve: Option<&'r Reserve>,
}

impl<'r> Claim<'r> {
    /// A claim with no tenant, no memory and no reserve to leave.
    pub const fn new(lane: Lane) -> Self {
        Self {
            lane,
            tenant: None,
            bytes: 0,
            reserve: None,
        }
    }

    /// Counts the claim towards a tenant's share of the slots and its bound on waiters.
    pub const fn tenant(mut self, tenant: TenantKey) -> Self {
        self.tenant = Some(tenant);
        self
    }

    /// Charges `bytes` to the memory budget. A claim of zero bytes always passes the memory gate.
    pub const fn memory(mut self, bytes: u64) -> Self {
        self.bytes = bytes;
        self
    }

    /// Admits the claim only if the reserve's slots would still be free afterwards.
    pub const fn leaving(mut self, reserve: &'r Reserve) -> Self {
        self.reserve = Some(reserve);
        self
    }

    #[inline]
    pub(crate) fn demand(self) -> Demand {
        Demand {
            lane: self.lane,
            tenant: self.tenant,
            bytes: self.bytes,
            reserve: self.reserve.map_or(0, Reserve::slots),
        }
    }

    pub(crate) fn count_reserve_refusal(self) {
        if let Some(reserve) = self.reserve {
            reserve.refusals.fetch_add(1, Relaxed);
        }
    }
}

/// A copy of a claim that does not borrow its reserve, so that it can be queued and held.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Demand {
    pub(crate) lane: Lane,
    pub(crate) tenant: Option<TenantKey>,
    pub(crate) bytes: u64,
    pub(crate) reserve: u16,
}
