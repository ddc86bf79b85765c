//! The documents about leases and the store's clean-up.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Leases {
    pub leases: Vec<Lease>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Lease {
    pub workspace: String,
    pub state: LeaseState,
    /// Grows each time the lease is taken.
    pub generation: u64,
    /// That holds it, or held it last.
    pub host: String,
    /// RFC 3339, on that host's clock.
    pub expires: Option<String>,
    /// The snapshot from which the workspace resumes.
    pub head: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum LeaseState {
    Active,
    Expired,
    Released,
    Revoked,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct RemovedSnapshot {
    pub snapshot: String,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Collect {
    /// Write and delete nothing.
    pub dry_run: bool,
    /// End the unfinished uploads that have written nothing for this long. A day if absent.
    pub abandon_after_seconds: Option<u64>,
}

/// What was deleted, or in a dry run would be.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Collected {
    pub dry_run: bool,
    pub snapshots: u64,
    pub packs: u64,
    /// Files that a killed daemon left in a local store.
    #[serde(default)]
    pub staging_files: u64,
    pub bytes: u64,
    /// The bucket was seen to keep deleted objects as old versions, which still take their space.
    #[serde(default)]
    pub versioned: bool,
    /// Left alone, since they may still be running.
    pub unfinished_uploads: u64,
    pub kept: Vec<Kept>,
}

/// A removed snapshot that a workspace still needs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = KeptSnapshot)]
pub(crate) struct Kept {
    pub snapshot: String,
    pub workspace: String,
    /// Where the upper is that pins it. Absent if it is kept as the head.
    pub host: Option<String>,
    /// The pin's key in the store.
    pub pin: Option<String>,
}
