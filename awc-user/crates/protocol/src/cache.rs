//! The documents about the host's cache.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A snapshot, or only what lies at a path in it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Part {
    /// A name or an id.
    pub snapshot: String,
    pub path: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Unpinned {
    pub pin: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Cache {
    pub max_bytes: u64,
    /// Until this is true, the figures cover only the files found since the start.
    pub reconciled: bool,
    pub warnings: Vec<String>,
    pub tenants: Vec<TenantCache>,
}

/// One tenant's part of the cache. Counters run from the daemon's start.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantCache {
    pub name: String,
    /// All that counts towards `max_bytes`.
    pub allocated_bytes: u64,
    /// Bytes in `one_hit`, `hot`, `metadata` and `pinned`.
    pub segments: BTreeMap<String, u64>,
    pub quarantined_bytes: u64,
    pub pins: Vec<Pin>,
    pub hits: u64,
    pub misses: u64,
    pub failed_reads: u64,
    pub corrupt_objects: u64,
    pub fetched_bytes: u64,
    pub evicted_bytes: u64,
    /// What the daemon wrote to the cache for this tenant.
    pub cache_written_bytes: u64,
    /// What it wrote to the store.
    pub store_written_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Pin {
    /// `SNAPSHOT` or `SNAPSHOT:PATH`, as it was given.
    pub name: String,
    pub bytes: u64,
}
