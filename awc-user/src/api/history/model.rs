//! The documents of the history's routes. Times are RFC 3339, in UTC, with milliseconds.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{
    api::model::OnBehalf,
    history::{
        Kind, Stage,
        incidents::{Action, Incident},
    },
};

/// Events, oldest first.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Events {
    pub events: Vec<Event>,
    #[serde(flatten)]
    pub place: Place,
}

/// Where a page ends.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Place {
    /// The cursor to pass as `after` to go on.
    pub next: u64,
    /// Whether there is more already.
    pub more: bool,
    /// Whether records after the cursor that was passed have been trimmed or have expired.
    pub missed: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Event {
    pub cursor: u64,
    pub at: String,
    /// `_host` for what concerns no one tenant.
    pub tenant: String,
    pub kind: Kind,
    /// What happened. `gap` stands for events that could not be kept.
    pub action: String,
    pub message: String,
    pub operation: Option<String>,
    #[schema(value_type = Object)]
    pub data: Value,
    #[serde(flatten)]
    pub payload: Payload,
}

/// An answer, a failure or a note's own document.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Payload {
    /// Null if there is none, or it was spilled or too large.
    #[schema(value_type = Option<Object>)]
    pub payload: Value,
    pub payload_bytes: u64,
    /// Null once it has expired.
    pub spilled: Option<Spilled>,
}

/// A payload that is at `/v1/payloads/{id}`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Spilled {
    pub id: String,
    pub expires_at: String,
}

/// Events of kind `note`, such as the start of a job or a deployment.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Notes {
    pub notes: Vec<Note>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Note {
    /// At most 1024 bytes.
    pub message: String,
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    pub payload: Value,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Noted {
    /// That of the last note.
    pub cursor: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Operations {
    pub operations: Vec<Operation>,
}

/// An import, a checkpoint, an export or a prefetch. Its payload is its answer or its failure.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Operation {
    pub id: String,
    pub tenant: String,
    pub action: String,
    /// The snapshot or workspace.
    pub target: String,
    pub state: Stage,
    pub started_at: String,
    /// Null while it runs, and if the daemon stopped first.
    pub ended_at: Option<String>,
    /// Received, sent, fetched or, for a checkpoint, stored.
    pub done_bytes: u64,
    #[serde(flatten)]
    pub payload: Payload,
}

/// Audit records, oldest first.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Audit {
    pub records: Vec<AuditRecord>,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub(crate) struct AuditRecord {
    pub cursor: u64,
    pub at: String,
    /// `operator`, `uid:N` or `awcd`.
    pub principal: String,
    pub tenant: String,
    /// A route's `operationId`, `connect`, what the daemon did to the tenant, or `gap`.
    pub action: String,
    /// The request's method and path, or a volume.
    pub target: Option<String>,
    /// `allowed`, `refused`, `contained` or, for a gap, `unknown`.
    pub decision: String,
    /// `OK`, an error's code, `DRY_RUN` or `LOST`.
    pub outcome: String,
    pub limit: Option<String>,
    /// The flags and names in the body of a mutation that succeeded.
    #[schema(value_type = Option<Object>)]
    pub asked: Option<Map<String, Value>>,
    pub operation: Option<String>,
    pub message: String,
    /// For a gap, how many records it stands for.
    pub lost: Option<u64>,
}

/// What went wrong with the volumes, and who was writing.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Explanation {
    pub since: String,
    /// Oldest first.
    pub incidents: Vec<Incident>,
    /// What the daemon did outside any of them.
    pub actions: Vec<Action>,
    /// Older incidents and actions that did not fit.
    pub left_out: u64,
    /// Over the whole period.
    pub usage: Period,
}

/// Each tenant's use of all watched volumes over a period that ends now, largest writer first.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = UsagePeriod)]
pub(crate) struct Period {
    /// Roll-ups are not split, so this can be a little earlier than was asked for.
    pub since: String,
    pub until: String,
    pub tenants: Vec<Used>,
}

/// As in `/v1/tenants`. A counter is null if its probe is not attached and nothing was counted.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = TenantPeriod)]
pub(crate) struct Used {
    pub name: String,
    pub dirtied_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    pub stall_seconds: Option<f64>,
    #[serde(flatten)]
    pub on_behalf: OnBehalf,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Offboard {
    /// Only say what would go and what would stay.
    pub dry_run: bool,
    /// Delete workspaces even if they have changes that are in no snapshot.
    pub discard: bool,
    /// Delete only its events, operations, roll-ups and spilled payloads.
    pub history_only: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Offboarded {
    pub tenant: String,
    pub dry_run: bool,
    /// Why a real run would be refused. Only a dry run has any.
    pub obstacles: Vec<String>,
    pub removed: Vec<Holding>,
    pub kept: Vec<Holding>,
}

/// A tenant's part of one store.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Holding {
    pub store: String,
    pub count: u64,
    /// Which, or why it is kept.
    pub note: String,
}
