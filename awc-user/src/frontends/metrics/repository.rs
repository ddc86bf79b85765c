//! The metrics of the cache and the fetch limiter, and what the daemon writes for each tenant.

use awc_protocol::cache::TenantCache;

use super::exposition::{Column, Exposition, columns};
use crate::{
    service::{Host, cache},
    storage::{cache::Segment, fetch::Counters},
};

const FETCH: &[Column<Counters, u64>] = columns! {
    "awc_fetch_queued" = |all| Some(all.queued),
        "Misses that are waiting for their turn.";
    "awc_fetch_in_flight" = |all| Some(all.in_flight),
        "Reads from the store under way.";
    "awc_fetch_bytes_in_flight" = |all| Some(all.bytes_in_flight),
        "The uncompressed size of the reads from the store under way.";
    "awc_fetch_demand_admitted_total" = |all| Some(all.demand_admitted),
        "Attempts at a read that something was waiting for.";
    "awc_fetch_prefetch_admitted_total" = |all| Some(all.prefetch_admitted),
        "Attempts at a speculative read.";
    "awc_fetch_prefetch_throttled_total" = |all| Some(all.prefetch_throttled),
        "Speculative reads turned away for lack of room.";
    "awc_fetch_queued_refused_total" = |all| Some(all.queued_refused),
        "Misses turned away from a full queue.";
};

const TENANT: &[Column<TenantCache, u64>] = columns! {
    "awc_cache_hits_total" = |own| Some(own.hits),
        "Reads answered from memory, and loads from disk.";
    "awc_cache_misses_total" = |own| Some(own.misses),
        "Reads that needed the store.";
    "awc_cache_failed_reads_total" = |own| Some(own.failed_reads),
        "Misses that ended in an error.";
    "awc_cache_corrupt_objects_total" = |own| Some(own.corrupt_objects),
        "Cached files that failed their hash.";
    "awc_cache_fetched_bytes_total" = |own| Some(own.fetched_bytes),
        "Bytes fetched for the cache, uncompressed.";
    "awc_cache_evicted_bytes_total" = |own| Some(own.evicted_bytes),
        "Bytes evicted, for room or under pressure.";
};

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let status = host.repository.status();
    let mut family = out.family("awc_cache_bytes", "Allocated to the cache's objects.");
    for segment in Segment::ALL {
        let bytes = status.cache.segment(segment).bytes;
        family.series(&[("segment", segment.label())], bytes);
    }
    out.table(FETCH, [([], &status.fetch)].into_iter());
    let tenants = status.cache.tenants.iter();
    let tenants = Vec::from_iter(tenants.map(|own| cache::tenant(own, &status)));
    let rows = tenants.iter().map(|own| ([("tenant", &*own.name)], own));
    out.table(TENANT, rows);
    let help = "Bytes that the daemon wrote on the tenant's behalf.";
    let mut family = out.family("awc_tenant_daemon_written_bytes_total", help);
    for own in &tenants {
        let labels = |to| [("tenant", &*own.name), ("to", to)];
        family.series(&labels("cache"), own.cache_written_bytes);
        family.series(&labels("store"), own.store_written_bytes);
    }
}
