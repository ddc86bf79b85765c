//! The documents of snapshots and the cache.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The named snapshots by name, and then the others.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Snapshots {
    pub snapshots: Vec<Snapshot>,
}

/// The figures are null if `error` says why it cannot be read.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Snapshot {
    /// Its id.
    pub snapshot: Option<String>,
    pub name: Option<String>,
    /// RFC 3339.
    pub created: Option<String>,
    /// Files, directories, symlinks and FIFOs.
    pub objects: Option<u64>,
    /// The sum of the files' sizes.
    pub bytes: Option<u64>,
    pub error: Option<String>,
}

/// A new snapshot.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Published {
    /// Its id.
    pub snapshot: String,
    pub name: String,
    pub tenant: String,
    pub objects: u64,
    pub bytes: u64,
    /// What the store grew by.
    pub stored_bytes: u64,
    /// What a snapshot cannot hold.
    pub dropped: Vec<Dropped>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Dropped {
    /// `device`, `socket`, `trusted_xattr` or `text_acl`.
    pub kind: String,
    pub count: u64,
    /// The first few.
    pub paths: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CopyTo {
    pub to_tenant: String,
    /// The copy's name. It may be left out if the source is given by name.
    pub name: Option<String>,
    /// Move the name if that tenant has it already.
    #[serde(default)]
    pub replace: bool,
}

/// A snapshot, or only what lies at a path in it.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Part {
    /// A name or an id.
    pub snapshot: String,
    pub path: Option<String>,
}

/// The blocks that were verified, prefetched or pinned.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Covered {
    /// Its id.
    pub snapshot: String,
    pub blocks: u64,
    /// Uncompressed.
    pub bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Unpinned {
    pub pin: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Cache {
    pub max_bytes: u64,
    /// Until this is true, the figures cover only the files found since the start.
    pub reconciled: bool,
    pub warnings: Vec<String>,
    pub tenants: Vec<TenantCache>,
}

/// One tenant's part of the cache. Counters run from the daemon's start.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct TenantCache {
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
pub(crate) struct Pin {
    /// `SNAPSHOT` or `SNAPSHOT:PATH`, as it was given.
    pub name: String,
    pub bytes: u64,
}
