//! The metrics of the cache and the fetch limiter, and what the daemon writes for each tenant.

use super::{cache, model::TenantCache};
use crate::{
    api::{Host, exposition::Exposition},
    storage::{cache::Segment, fetch::Counters},
};

/// A metric's name and help, and how to get its value.
type Column<T> = (&'static str, &'static str, fn(&T) -> u64);

const FETCH: [Column<Counters>; 7] = [
    (
        "awc_fetch_queued",
        "Misses that are waiting for their turn.",
        |all| all.queued,
    ),
    (
        "awc_fetch_in_flight",
        "Reads from the store under way.",
        |all| all.in_flight,
    ),
    (
        "awc_fetch_bytes_in_flight",
        "Their size, uncompressed.",
        |all| all.bytes_in_flight,
    ),
    (
        "awc_fetch_demand_admitted_total",
        "Attempts at a read that something was waiting for.",
        |all| all.demand_admitted,
    ),
    (
        "awc_fetch_prefetch_admitted_total",
        "Attempts at a speculative read.",
        |all| all.prefetch_admitted,
    ),
    (
        "awc_fetch_prefetch_throttled_total",
        "Speculative reads turned away for lack of room.",
        |all| all.prefetch_throttled,
    ),
    (
        "awc_fetch_queued_refused_total",
        "Misses turned away from a full queue.",
        |all| all.queued_refused,
    ),
];

const TENANT: [Column<TenantCache>; 6] = [
    (
        "awc_cache_hits_total",
        "Reads answered from memory, and loads from disk.",
        |own| own.hits,
    ),
    (
        "awc_cache_misses_total",
        "Reads that needed the store.",
        |own| own.misses,
    ),
    (
        "awc_cache_failed_reads_total",
        "Misses that ended in an error.",
        |own| own.failed_reads,
    ),
    (
        "awc_cache_corrupt_objects_total",
        "Cached files that failed their hash.",
        |own| own.corrupt_objects,
    ),
    (
        "awc_cache_fetched_bytes_total",
        "Bytes fetched for the cache, uncompressed.",
        |own| own.fetched_bytes,
    ),
    (
        "awc_cache_evicted_bytes_total",
        "Bytes evicted, for room or under pressure.",
        |own| own.evicted_bytes,
    ),
];

pub(in crate::api) fn render(out: &mut Exposition, host: &Host) {
    let status = host.repository.status();
    let mut family = out.family(
        "awc_cache_bytes",
        "gauge",
        "Allocated to the cache's objects.",
    );
    for segment in Segment::ALL {
        family.series(
            &[("segment", segment.label())],
            status.cache.segment(segment).bytes,
        );
    }
    for (name, help, value) in FETCH {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        out.family(name, kind, help)
            .series(&[], value(&status.fetch));
    }
    let tenants = Vec::from_iter(
        status
            .cache
            .tenants
            .iter()
            .map(|own| cache::tenant(own, &status)),
    );
    for (name, help, value) in TENANT {
        let mut family = out.family(name, "counter", help);
        for own in &tenants {
            family.series(&[("tenant", &own.name)], value(own));
        }
    }
    let mut family = out.family(
        "awc_tenant_daemon_written_bytes_total",
        "counter",
        "Bytes that the daemon wrote on the tenant's behalf.",
    );
    for own in &tenants {
        family.series(
            &[("tenant", &own.name), ("to", "cache")],
            own.cache_written_bytes,
        );
        family.series(
            &[("tenant", &own.name), ("to", "store")],
            own.store_written_bytes,
        );
    }
}
