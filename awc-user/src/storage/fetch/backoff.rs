//! The pauses between attempts at a fetch.

use std::time::Duration;

use backon::ExponentialBuilder;

/// Jitter adds up to 100% to each delay, so that readers do not all retry together. The first pause
/// is therefore 10 to 20 ms, and the longest is 1 to 2 s. The caller's deadline ends the attempts.
pub(crate) const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();
