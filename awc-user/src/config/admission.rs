//! Reads the limits that admit a request: `[api]`, `[governor]` and the rates in `[quota]`.

use std::time::Duration;

use super::{Invalid, KIB, MIB, Section};
use crate::quota::Rate;

/// A limit on all tenants together, and a limit on each tenant.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedLimit {
    pub all: u64,
    pub each: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Api {
    pub connections: SharedLimit,
    pub refused_connections: usize,
    pub read_timeout: Duration,
    pub write_timeout: Duration,
    pub request_bytes: u64,
    pub buffered_bytes: SharedLimit,
    pub operations_per_tenant: u64,
    pub waiters: SharedLimit,
    pub keys: SharedLimit,
    pub key_retention: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Governor {
    pub settings: awc_governor::Settings,
    pub operator_reserve: u16,
}

impl Api {
    pub(super) fn read(api: &Section<'_>) -> Result<Self, Invalid> {
        let counts = |key: &str, all, each: u64, most| {
            let all = api.within(key, all, 1..=most)?;
            let each = api.within(&format!("{key}_per_tenant"), each.min(all), 1..=all)?;
            Ok(SharedLimit { all, each })
        };
        let timeout = |key| {
            let range = Duration::from_millis(100)..=Duration::from_hours(1);
            api.within(key, Duration::from_secs(30), range)
        };
        let request_bytes = api.size("max_request_bytes", MIB, KIB..=16 * MIB)?;
        let all = api.size("max_buffered_bytes", 128 * MIB, request_bytes..=1 << 40)?;
        let each = all.min(16 * MIB);
        let each = api.size("max_buffered_bytes_per_tenant", each, request_bytes..=all)?;
        let operations = 1..=1_000_000;
        let day = Duration::from_hours(24);
        let retentions = Duration::from_secs(1)..=day * 365;
        Ok(Self {
            connections: counts("max_connections", 2048, 256, 65_536)?,
            refused_connections: api.within("max_refused_connections", 64, 1..=1024)?,
            read_timeout: timeout("read_timeout")?,
            write_timeout: timeout("write_timeout")?,
            request_bytes,
            buffered_bytes: SharedLimit { all, each },
            operations_per_tenant: api.within("max_operations_per_tenant", 10_000, operations)?,
            waiters: counts("max_waiters", 1024, 128, 65_536)?,
            keys: counts("max_idempotency_keys", 100_000, 10_000, 10_000_000)?,
            key_retention: api.within("idempotency_retention", day, retentions)?,
        })
    }
}

impl Governor {
    pub(super) fn read(section: &Section<'_>) -> Result<Self, Invalid> {
        let mut settings = awc_governor::Settings::default();
        settings.max_concurrency = section.or("max_concurrency", settings.max_concurrency)?;
        settings.min_concurrency = section.optional("min_concurrency")?;
        settings.max_waiters = section.or("max_waiters", settings.max_waiters)?;
        let each = settings.max_waiters_per_tenant.min(settings.max_waiters);
        settings.max_waiters_per_tenant = section.or("max_waiters_per_tenant", each)?;
        let budget = settings.memory_budget_bytes;
        settings.memory_budget_bytes =
            section.size("memory_budget_bytes", budget, MIB..=1 << 50)?;
        for (key, value) in [
            ("cheap_target", &mut settings.cheap_target),
            ("read_target", &mut settings.read_target),
            ("write_target", &mut settings.write_target),
            ("interval", &mut settings.interval),
            ("park_deadline", &mut settings.park_deadline),
        ] {
            *value = section.or(key, *value)?;
        }
        (settings.validate()).map_err(|error| section.invalid(error.key(), &error))?;

        let slots = settings.max_concurrency;
        let reserve = section.or("operator_reserve", 4.min(slots / 2))?;
        let operator_reserve = u16::try_from(reserve).ok().filter(|_| reserve < slots);
        let operator_reserve = operator_reserve.ok_or_else(|| {
            let fix = format!("keep it below max_concurrency ({slots})");
            let problem = format!("{reserve} leaves tenants no slot; {fix}");
            section.invalid("operator_reserve", problem)
        })?;
        Ok(Self {
            settings,
            operator_reserve,
        })
    }
}

/// Reads a rate and its burst from `[quota]`, or from a tenant's entry that overrides `inherited`.
/// A burst that is not set follows the rate, so that setting a rate alone is enough to limit.
pub(super) fn read_rate(
    section: &Section<'_>,
    [rate_key, burst_key]: [&str; 2],
    inherited: &Rate,
) -> Result<Rate, Invalid> {
    let per_second = section.or(rate_key, inherited.per_second)?;
    let burst = match inherited.burst {
        0 if section.has(rate_key) => per_second,
        burst => burst,
    };
    Ok(Rate {
        per_second,
        burst: section.or(burst_key, burst)?,
        key: section.key_in_force(rate_key, &inherited.key),
    })
}

pub(super) const API_RATE_KEYS: [&str; 2] = ["api_rate_per_second", "api_burst"];
