//! Reads `[lease]`, and how long a checkpointed upper is kept after its unmount.

use std::time::Duration;

use super::{Invalid, Section};
use crate::storage::workspace::LeaseTimings;

const YEAR: u64 = 365 * 24 * 3600;

pub(super) fn read(root: &Section<'_>, key_retention: Duration) -> Result<LeaseTimings, Invalid> {
    let seconds = |section: &Section<'_>, key, default| {
        let seconds = section.within(key, default, 1..=YEAR);
        seconds.map(Duration::from_secs)
    };
    let (lease, checkpoint) = (root.section("lease")?, root.section("checkpoint")?);
    let renew_interval = seconds(&lease, "renew_interval_seconds", 30)?;
    let expiry = seconds(&lease, "expiry_seconds", 90)?;
    if renew_interval >= expiry {
        let key = match lease.has("expiry_seconds") {
            true => "expiry_seconds",
            false => "renew_interval_seconds",
        };
        let (renew, expiry) = (renew_interval.as_secs(), expiry.as_secs());
        let problem =
            format!("renew_interval_seconds ({renew}) must be below expiry_seconds ({expiry})");
        return Err(lease.invalid(key, problem));
    }
    Ok(LeaseTimings {
        renew_interval,
        expiry,
        disconnected_grace: seconds(&lease, "disconnected_grace_seconds", 60)?,
        local_grace: seconds(&checkpoint, "preserve_local_grace_seconds", 3600)?,
        key_retention,
    })
}
