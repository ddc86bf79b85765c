//! Why a claim was turned away. A refusal is `Copy`, and is formatted only when displayed.

/// The check that a claim failed. Each variant says what [`Refusal::limit`] and
/// [`Refusal::observed`] measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Gate {
    /// No slot is free. The present limit, and the operations running.
    Concurrency,
    /// Only reserved slots are free. The slots outside the reserve, and the operations running.
    Reserve,
    /// The tenant has its share while another waits. The share, and the tenant's operations.
    TenantShare,
    /// The free slots are held for other lanes. The slots not held, and the operations running.
    Lane,
    /// The budget in bytes, and the bytes charged plus those claimed here and by an earlier waiter.
    Memory,
    /// No room to park. The bound on waiters, and their number.
    Waiters,
    /// No room for this tenant to park. The bound on its waiters, and their number.
    TenantWaiters,
}

impl Gate {
    /// Every gate, in the order they are checked.
    pub const ALL: &[Self] = &[
        Self::Concurrency,
        Self::Reserve,
        Self::TenantShare,
        Self::Lane,
        Self::Memory,
        Self::Waiters,
        Self::TenantWaiters,
    ];

    /// A stable name, fit for a metric label.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Concurrency => "concurrency",
            Self::Reserve => "reserve",
            Self::TenantShare => "tenant_share",
            Self::Lane => "lane",
            Self::Memory => "memory",
            Self::Waiters => "waiters",
            Self::TenantWaiters => "tenant_waiters",
        }
    }

    /// The field of [`Settings`](crate::Settings) that, raised, makes room at this gate.
    pub const fn setting(self) -> &'static str {
        match self {
            Self::Concurrency | Self::Reserve | Self::TenantShare | Self::Lane => "max_concurrency",
            Self::Memory => "memory_budget_bytes",
            Self::Waiters => "max_waiters",
            Self::TenantWaiters => "max_waiters_per_tenant",
        }
    }
}

/// A final refusal, already counted. After parking, it names what still blocked the claim at the
/// deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "refused at the {} gate: limit {limit}, observed {observed}; {} raise {}",
    gate.name(),
    if *permanent { "claim less or" } else { "retry later or" },
    gate.setting()
)]
pub struct Refusal {
    gate: Gate,
    limit: u64,
    observed: u64,
    permanent: bool,
}

impl Refusal {
    pub(crate) fn new(gate: Gate, limit: impl Into<u64>, observed: impl Into<u64>) -> Self {
        Self {
            gate,
            limit: limit.into(),
            observed: observed.into(),
            permanent: false,
        }
    }

    pub(crate) fn permanent_if(self, permanent: bool) -> Self {
        Self { permanent, ..self }
    }

    /// The first gate that the claim failed.
    pub const fn gate(&self) -> Gate {
        self.gate
    }

    /// The value of the limit at that gate.
    pub const fn limit(&self) -> u64 {
        self.limit
    }

    /// The value that was measured against the limit.
    pub const fn observed(&self) -> u64 {
        self.observed
    }

    /// Whether even an idle governor would refuse: the claim is larger than the memory budget, or
    /// its reserve covers every slot. Such a claim never parks.
    pub const fn is_permanent(&self) -> bool {
        self.permanent
    }
}
