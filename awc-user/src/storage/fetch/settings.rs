//! The limiter's bounds, and the refusals that name them.

use std::fmt;

/// The config keys of the same names under `[cache]`. A concurrency of 0 is treated as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    pub max_remote_fetches: u32,
    pub max_remote_fetches_per_tenant: u32,
    pub max_prefetch_fetches: u32,
    pub max_bytes_in_flight: u64,
    pub default_size_reservation: u64,
    pub max_queued_misses: u32,
    /// A rate of 0 means no limit.
    pub max_fetch_bytes_per_second_per_tenant: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_remote_fetches: 64,
            max_remote_fetches_per_tenant: 16,
            max_prefetch_fetches: 8,
            max_bytes_in_flight: 256 << 20,
            default_size_reservation: 1 << 20,
            max_queued_misses: 256,
            max_fetch_bytes_per_second_per_tenant: 0,
        }
    }
}

/// A limit that was reached. `value` and `observed` are in the unit of the config key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limit {
    pub key: &'static str,
    pub value: u64,
    pub observed: u64,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, value, observed) = (self.key, self.value, self.observed);
        write!(f, "{key} is {value}, observed {observed}")
    }
}

/// Why a fetch was not admitted. Both reasons are temporary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("prefetch is throttled: {0}")]
    Throttled(Limit),
    #[error("too many reads are waiting for the store: {0}")]
    Saturated(Limit),
}

impl Refusal {
    pub(crate) fn limit(self) -> Limit {
        let (Self::Throttled(limit) | Self::Saturated(limit)) = self;
        limit
    }
}
