//! The documents about workspaces' leases.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Leases {
    pub leases: Vec<Lease>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Lease {
    pub workspace: String,
    pub state: LeaseState,
    /// A number that grows each time the lease is taken.
    pub generation: u64,
    /// The host that holds the lease, or held it last.
    pub host: String,
    /// When the lease expires, in RFC 3339 and by the holder's clock.
    pub expires: Option<String>,
    /// The snapshot from which the workspace resumes.
    pub head: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum LeaseState {
    Active,
    Expired,
    Released,
    Revoked,
}
