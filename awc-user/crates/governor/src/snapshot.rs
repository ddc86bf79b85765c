//! The governor's gauges and counters, copied out for metrics.

use crate::{Gate, Lane, claim::LANES};

/// The operations of one lane or one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// The operations that hold a slot.
    pub running: u32,
    /// The operations that are parked.
    pub waiting: u32,
}

/// The governor's gauges and counters at one moment. A counter only grows, from zero at creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Gauge: the adaptive limit. `running` exceeds it while a shrink is still draining.
    pub limit: u32,
    /// Gauge: operations that hold a slot.
    pub running: u32,
    /// Gauge: parked claims.
    pub waiting: u32,
    /// Gauge: bytes claimed by running operations, growth included.
    pub memory_bytes: u64,
    /// Gauge: the part of `memory_bytes` that is past the budget.
    pub overdrawn_bytes: u64,
    /// Counter: times that growth took `memory_bytes` past the budget.
    pub overdrafts: u64,
    /// Counter: claims that parked.
    pub parked: u64,
    /// Counter: parked claims whose future was dropped before it had an answer.
    pub cancelled: u64,
    pub(crate) lanes: [Load; LANES],
    pub(crate) sheds: [u64; Gate::ALL.len()],
}

impl Snapshot {
    /// Gauges for one lane.
    pub const fn lane(&self, lane: Lane) -> Load {
        self.lanes[lane as usize]
    }

    /// Counter: final refusals at `gate`. It stays zero for [`Gate::Reserve`], whose refusals are
    /// counted in the caller's [`Reserve`](crate::Reserve).
    pub const fn sheds(&self, gate: Gate) -> u64 {
        self.sheds[gate as usize]
    }
}
