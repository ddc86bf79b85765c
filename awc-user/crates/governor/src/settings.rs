//! The governor's settings. They are checked once, so admission never meets a contradictory set.

use std::time::Duration;

use crate::{Lane, usage::MAX_SLOTS};

const DEFAULT_MIN_CONCURRENCY: u32 = 10;
/// Dispatch scans the queue under a lock, so its length is kept modest.
const MAX_WAITERS: u32 = 16_384;
const MAX_DURATION: Duration = Duration::from_hours(24);

/// Start from [`Settings::default`] and change fields. [`Governor::new`](crate::Governor::new)
/// validates them. Durations are above zero and at most a day.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The counter, at which the limit starts and which is never passed. 1 to 32,767; default 100.
    pub max_concurrency: u32,
    /// The floor of the limit. If it is unset, it is 10 or the counter, whichever is less.
    pub min_concurrency: Option<u32>,
    /// The acceptable wait in the cheap lane. Default 5 ms.
    pub cheap_target: Duration,
    /// The acceptable wait in the read lane. Default 50 ms.
    pub read_target: Duration,
    /// The acceptable wait in the write lane. Default 500 ms.
    pub write_target: Duration,
    /// How long a lane's waits must all be over target before the limit shrinks. Default 1 s.
    pub interval: Duration,
    /// How long a claim parks before it is refused. Default 10 s.
    pub park_deadline: Duration,
    /// The memory that running operations may claim together. Above zero; default 512 MiB.
    pub memory_budget_bytes: u64,
    /// How many claims may park. Their room is allocated up front. 1 to 16,384; default 1,024.
    pub max_waiters: u32,
    /// How many claims of one tenant may park. 1 to `max_waiters`; default 256.
    pub max_waiters_per_tenant: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_concurrency: 100,
            min_concurrency: None,
            cheap_target: Duration::from_millis(5),
            read_target: Duration::from_millis(50),
            write_target: Duration::from_millis(500),
            interval: Duration::from_secs(1),
            park_deadline: Duration::from_secs(10),
            memory_budget_bytes: 512 << 20,
            max_waiters: 1024,
            max_waiters_per_tenant: 256,
        }
    }
}

/// A setting that is out of range or contradicts another.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{key} is {value}, but must be {allowed}")]
pub struct SettingsError {
    key: &'static str,
    value: String,
    allowed: String,
}

impl SettingsError {
    /// The field of [`Settings`] to change.
    pub const fn key(&self) -> &'static str {
        self.key
    }
}

impl Settings {
    /// Checks every field without building a governor.
    ///
    /// # Errors
    ///
    /// Names a field that is out of range, with its value and what is allowed.
    pub fn validate(&self) -> Result<(), SettingsError> {
        let (counter, waiters) = (self.max_concurrency, self.max_waiters);
        let (floor, per_tenant) = (self.floor(), self.max_waiters_per_tenant);
        let of_waiters = " (max_waiters)";
        for (key, value, most, bound_by) in [
            ("max_concurrency", counter, MAX_SLOTS, ""),
            ("min_concurrency", floor, counter, " (max_concurrency)"),
            ("max_waiters", waiters, MAX_WAITERS, ""),
            ("max_waiters_per_tenant", per_tenant, waiters, of_waiters),
        ] {
            if !(1..=most).contains(&value) {
                return invalid(key, value, format!("from 1 to {most}{bound_by}"));
            }
        }
        for (key, value) in [
            ("cheap_target", self.cheap_target),
            ("read_target", self.read_target),
            ("write_target", self.write_target),
            ("interval", self.interval),
            ("park_deadline", self.park_deadline),
        ] {
            if value.is_zero() || value > MAX_DURATION {
                return invalid(key, value, "above zero and at most 24 hours");
            }
        }
        if self.memory_budget_bytes == 0 {
            return invalid("memory_budget_bytes", 0, "above zero");
        }
        Ok(())
    }

    pub(crate) fn floor(&self) -> u32 {
        self.min_concurrency
            .unwrap_or(DEFAULT_MIN_CONCURRENCY.min(self.max_concurrency))
    }

    pub(crate) fn target(&self, lane: Lane) -> Duration {
        match lane {
            Lane::Cheap => self.cheap_target,
            Lane::Read => self.read_target,
            Lane::Write => self.write_target,
        }
    }
}

fn invalid(
    key: &'static str,
    value: impl std::fmt::Debug,
    allowed: impl Into<String>,
) -> Result<(), SettingsError> {
    Err(SettingsError {
        key,
        value: format!("{value:?}"),
        allowed: allowed.into(),
    })
}
