//! Limits a tenant's byte rate with a token bucket that holds one second's worth and starts full.

use std::time::Duration;

use tokio::time::Instant;

const BURST: Duration = Duration::from_secs(1);

pub(super) struct TokenBucket {
    bytes_per_second: u64,
    full_at: Instant,
}

impl TokenBucket {
    /// `None` for a rate of 0, which is unlimited.
    pub(super) fn new(bytes_per_second: u64) -> Option<Self> {
        (bytes_per_second > 0).then(|| Self {
            bytes_per_second,
            full_at: Instant::now(),
        })
    }

    /// How long a fetch of `bytes` must wait. A fetch larger than the bucket waits for a full
    /// bucket and then overdraws it.
    pub(super) fn delay_for(&self, bytes: u64) -> Duration {
        (self.time_to_refill() + self.cost(bytes).min(BURST)).saturating_sub(BURST)
    }

    pub(super) fn charge(&mut self, bytes: u64) {
        self.full_at = self.full_at.max(Instant::now()) + self.cost(bytes);
    }

    /// The bytes that were taken from the bucket and have not been refilled yet.
    pub(super) fn spent(&self) -> u64 {
        let bytes =
            self.time_to_refill().as_micros() * u128::from(self.bytes_per_second) / 1_000_000;
        bytes.try_into().unwrap_or(u64::MAX)
    }

    fn time_to_refill(&self) -> Duration {
        self.full_at.saturating_duration_since(Instant::now())
    }

    fn cost(&self, bytes: u64) -> Duration {
        let nanos = u128::from(bytes) * 1_000_000_000 / u128::from(self.bytes_per_second);
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}
