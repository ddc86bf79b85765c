//! The documents about the host's cache.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A whole snapshot, or one file or directory in it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Part {
    /// The snapshot's name or id.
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
    /// Whether the daemon has scanned the cache since it started. Until then the figures are
    /// partial.
    pub reconciled: bool,
    pub warnings: Vec<String>,
    pub tenants: Vec<TenantCache>,
}

/// One tenant's part of the cache. Counters run from the daemon's start.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TenantCache {
    pub name: String,
    /// The tenant's bytes that count towards `max_bytes`.
    pub allocated_bytes: u64,
    /// The bytes in each segment: `one_hit`, `hot`, `metadata` and `pinned`.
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
    /// What the daemon wrote to the store for this tenant.
    pub store_written_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Pin {
    /// `SNAPSHOT` or `SNAPSHOT:PATH`, as it was given when the pin was made.
    pub name: String,
    pub bytes: u64,
}
