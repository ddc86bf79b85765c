//! The metrics of the cache and the fetch limiter, and what the daemon writes for each tenant.

use awc_protocol::cache::TenantCache;

use super::exposition::{Column, Exposition};
use crate::{
    service::{Host, cache},
    storage::{cache::Segment, fetch::Counters},
};

const FETCH: [Column<Counters, u64>; 7] = [
    (
        "awc_fetch_queued",
        "Misses that are waiting for their turn.",
        |all| Some(all.queued),
    ),
    (
        "awc_fetch_in_flight",
        "Reads from the store under way.",
        |all| Some(all.in_flight),
    ),
    (
        "awc_fetch_bytes_in_flight",
        "The uncompressed size of the reads from the store under way.",
        |all| Some(all.bytes_in_flight),
    ),
    (
        "awc_fetch_demand_admitted_total",
        "Attempts at a read that something was waiting for.",
        |all| Some(all.demand_admitted),
    ),
    (
        "awc_fetch_prefetch_admitted_total",
        "Attempts at a speculative read.",
        |all| Some(all.prefetch_admitted),
    ),
    (
        "awc_fetch_prefetch_throttled_total",
        "Speculative reads turned away for lack of room.",
        |all| Some(all.prefetch_throttled),
    ),
    (
        "awc_fetch_queued_refused_total",
        "Misses turned away from a full queue.",
        |all| Some(all.queued_refused),
    ),
];

const TENANT: [Column<TenantCache, u64>; 6] = [
    (
        "awc_cache_hits_total",
        "Reads answered from memory, and loads from disk.",
        |own| Some(own.hits),
    ),
    (
        "awc_cache_misses_total",
        "Reads that needed the store.",
        |own| Some(own.misses),
    ),
    (
        "awc_cache_failed_reads_total",
        "Misses that ended in an error.",
        |own| Some(own.failed_reads),
    ),
    (
        "awc_cache_corrupt_objects_total",
        "Cached files that failed their hash.",
        |own| Some(own.corrupt_objects),
    ),
    (
        "awc_cache_fetched_bytes_total",
        "Bytes fetched for the cache, uncompressed.",
        |own| Some(own.fetched_bytes),
    ),
    (
        "awc_cache_evicted_bytes_total",
        "Bytes evicted, for room or under pressure.",
        |own| Some(own.evicted_bytes),
    ),
];

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let status = host.repository.status();
    let mut family = out.family("awc_cache_bytes", "Allocated to the cache's objects.");
    for segment in Segment::ALL {
        let bytes = status.cache.segment(segment).bytes;
        family.series(&[("segment", segment.label())], bytes);
    }
    out.table(&FETCH, [([], &status.fetch)].into_iter());
    let tenants = status.cache.tenants.iter();
    let tenants = Vec::from_iter(tenants.map(|own| cache::tenant(own, &status)));
    let rows = tenants.iter().map(|own| ([("tenant", &*own.name)], own));
    out.table(&TENANT, rows);
    let mut family = out.family(
        "awc_tenant_daemon_written_bytes_total",
        "Bytes that the daemon wrote on the tenant's behalf.",
    );
    for own in &tenants {
        let labels = |to| [("tenant", &*own.name), ("to", to)];
        family.series(&labels("cache"), own.cache_written_bytes);
        family.series(&labels("store"), own.store_written_bytes);
    }
}
