//! The documents about events, operations and the audit trail. Times are RFC 3339, in UTC.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

/// Events, oldest first.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Events {
    pub events: Vec<Event>,
    #[serde(flatten)]
    pub place: Place,
}

/// Where a page ends.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Place {
    /// The cursor to pass as `after` to go on.
    pub next: u64,
    /// Whether there is more already.
    pub more: bool,
    /// Whether records after the cursor that was passed have been trimmed or have expired.
    pub missed: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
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
pub struct Payload {
    /// Null if there is none, or it was spilled or too large.
    #[schema(value_type = Option<Object>)]
    pub payload: Value,
    pub payload_bytes: u64,
    /// Null once it has expired.
    pub spilled: Option<Spilled>,
}

/// A payload that is at `/v1/payloads/{id}`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Spilled {
    pub id: String,
    pub expires_at: String,
}

/// Events of kind `note`, such as the start of a job or a deployment.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Notes {
    pub notes: Vec<Note>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Note {
    /// At most 1024 bytes.
    pub message: String,
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    pub payload: Value,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Noted {
    /// That of the last note.
    pub cursor: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Operations {
    pub operations: Vec<Operation>,
}

/// An import, a checkpoint, an export or a prefetch. Its payload is its answer or its failure.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Operation {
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
pub struct Audit {
    pub records: Vec<AuditRecord>,
    #[serde(flatten)]
    pub place: Place,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct AuditRecord {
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

/// What a record is about. Each tenant has a stream of each kind.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[schema(as = EventKind)]
pub enum Kind {
    Progress,
    Result,
    Error,
    State,
    Note,
    Containment,
    Incident,
    /// The index by operation id.
    Operation,
    /// A roll-up on its way to its own table.
    Usage,
    /// In the audit trail: a mutation that succeeded.
    Change,
    /// In the audit trail: a request that was refused, or a mutation that failed.
    Refusal,
    /// In the audit trail: what the daemon did to a tenant.
    Intervention,
}

/// How far an operation has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = OperationState)]
pub enum Stage {
    Running,
    Succeeded,
    Failed,
    /// Its client left, or the daemon stopped, before it had a result.
    #[default]
    #[serde(other)]
    Interrupted,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Where a page starts. With neither field, it starts at the oldest record that is kept.
#[derive(Clone, Copy, Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Start {
    /// Start after this cursor.
    pub after: Option<u64>,
    /// Start this long ago.
    pub since_seconds: Option<u64>,
}
