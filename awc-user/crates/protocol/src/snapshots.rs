//! The documents about snapshots in the store.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// The named snapshots by name, and then the others.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshots {
    pub snapshots: Vec<Snapshot>,
}

/// The figures are null if `error` says why it cannot be read.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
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
pub struct Published {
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
pub struct Dropped {
    /// `device`, `socket`, `trusted_xattr` or `text_acl`.
    pub kind: String,
    pub count: u64,
    /// The first few.
    pub paths: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CopyTo {
    pub to_tenant: String,
    /// The copy's name. It may be left out if the source is given by name.
    pub name: Option<String>,
    /// Move the name if that tenant has it already.
    #[serde(default)]
    pub replace: bool,
}

/// The blocks that were verified, prefetched or pinned.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Covered {
    /// Its id.
    pub snapshot: String,
    pub blocks: u64,
    /// Uncompressed.
    pub bytes: u64,
}

/// The query of an import.
#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ImportOptions {
    /// Move the name if it is taken.
    #[serde(default)]
    pub replace: bool,
    /// The tar holds a workspace's changes. Apply them to this snapshot, a name or an id.
    pub onto: Option<String>,
}

/// The query of a workspace's export.
#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ExportOptions {
    /// Ignore `quota.max_export_bytes`. Only the operator may set this.
    #[serde(default)]
    pub ignore_quota: bool,
    /// Export only the upper, with its deletions. This needs no store.
    #[serde(default)]
    pub changes: bool,
}
