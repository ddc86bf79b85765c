//! The documents about removing a tenant from every store.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Offboard {
    /// Only say what would go and what would stay.
    pub dry_run: bool,
    /// Delete workspaces even if they have changes that are in no snapshot.
    pub discard: bool,
    /// Delete only its events, operations, roll-ups and spilled payloads.
    pub history_only: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Offboarded {
    pub tenant: String,
    pub dry_run: bool,
    /// Why a real run would be refused. Only a dry run has any.
    pub obstacles: Vec<String>,
    pub removed: Vec<Holding>,
    pub kept: Vec<Holding>,
}

/// A tenant's part of one store.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Holding {
    pub store: String,
    pub count: u64,
    /// Which, or why it is kept.
    pub note: String,
}
