//! The documents about frozen tenants and the limits on their uppers.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How tenants are contained, and who is.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Containment)]
pub struct Overview {
    /// How limits on uppers are enforced: `project_quota` or `measured`.
    pub mode: String,
    pub dry_run: bool,
    /// About volumes at level 4 or 5.
    pub warnings: Vec<String>,
    pub tenants: Vec<Contained>,
}

/// A tenant that has workspaces, or cgroups that may be frozen.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Contained {
    pub name: String,
    /// False in a dry run, which gives the next three all the same.
    pub frozen: bool,
    /// `upper_bytes`, `upper_inodes`, `volume_bytes`, `volume_inodes` or `operator`.
    pub reason: Option<String>,
    /// Why, and how to go on.
    pub message: Option<String>,
    /// RFC 3339, in UTC.
    pub since: Option<String>,
    /// What its uppers hold. Null unless it has a limit.
    pub upper_bytes: Option<u64>,
    pub upper_inodes: Option<u64>,
    pub max_upper_bytes: Option<u64>,
    pub max_upper_inodes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Room {
    pub granted: bool,
    /// Whether it is the tenant's own limit that is in the way, and not the volume.
    pub over_limit: bool,
    pub message: Option<String>,
}

/// How long the daemon keeps the bytes that a [`Room`] has granted.
pub const PROMISED_FOR: Duration = Duration::from_secs(1);
