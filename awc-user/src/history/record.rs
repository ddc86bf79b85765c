//! One record, as it is queued, set aside and stored.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The tenant of records that concern the whole host. No tenant can have this name.
pub(crate) const HOST: &str = "_host";

const MAX_TEXT_BYTES: usize = 1024;
/// About what a record takes besides its text, in memory and in a table.
const OVERHEAD_BYTES: u64 = 128;

/// What a record is about. Each tenant has a stream of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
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

impl Kind {
    pub(crate) const EVENTS: [Self; 7] = [
        Self::Progress,
        Self::Result,
        Self::Error,
        Self::State,
        Self::Note,
        Self::Containment,
        Self::Incident,
    ];
    pub(crate) const AUDIT: [Self; 3] = [Self::Change, Self::Refusal, Self::Intervention];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Progress => "progress",
            Self::Result => "result",
            Self::Error => "error",
            Self::State => "state",
            Self::Note => "note",
            Self::Containment => "containment",
            Self::Incident => "incident",
            Self::Operation => "operation",
            Self::Usage => "usage",
            Self::Change => "change",
            Self::Refusal => "refusal",
            Self::Intervention => "intervention",
        }
    }

    /// One of [`EVENTS`](Self::EVENTS), as a person typed it.
    pub(crate) fn of_event(typed: &str) -> Result<Self, String> {
        let is_meant = |kind: &Self| kind.label().eq_ignore_ascii_case(typed.trim());
        Self::EVENTS.into_iter().find(is_meant).ok_or_else(|| {
            let known = Self::EVENTS.map(Self::label).join(", ");
            format!("{typed:?} is not a kind of event; use one of {known}")
        })
    }

    pub(super) fn of_label(label: &str) -> Option<Self> {
        let all = Self::EVENTS.into_iter().chain(Self::AUDIT);
        (all.chain([Self::Operation])).find(|kind| kind.label() == label)
    }

    pub(super) fn is_audit(self) -> bool {
        Self::AUDIT.contains(&self)
    }

    /// Whether it is committed without waiting for a batch, and trimmed for room only after the rest.
    pub(super) fn is_evidence(self) -> bool {
        matches!(
            self,
            Self::Containment | Self::Incident | Self::Change | Self::Intervention
        )
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// Its place among all records: the microsecond at which it was queued, or one more than the
    /// place before if that is later. So a cursor outlives a crash, and counts nobody's records.
    pub seq: u64,
    /// Milliseconds since 1970.
    pub at: u64,
    pub tenant: String,
    pub kind: Kind,
    pub operation: Option<String>,
    pub action: String,
    pub message: String,
    /// JSON that the daemon made, of a size that its shape bounds.
    pub data: String,
    /// JSON of any size, unless it has been spilled or left out.
    pub payload: Option<String>,
    pub payload_bytes: u64,
    /// The payload's id in the spill directory.
    pub spill: Option<String>,
}

impl Record {
    pub(crate) fn new(tenant: &str, kind: Kind, action: &str, message: &str) -> Self {
        Self {
            seq: 0,
            at: now(),
            tenant: clip(tenant).into(),
            kind,
            operation: None,
            action: clip(action).into(),
            message: clip(message).into(),
            data: "{}".into(),
            payload: None,
            payload_bytes: 0,
            spill: None,
        }
    }

    pub(crate) fn data(mut self, data: impl Serialize) -> Self {
        self.data = serde_json::json!(data).to_string();
        self
    }

    pub(crate) fn payload(mut self, payload: &Value) -> Self {
        self.payload = (!payload.is_null()).then(|| payload.to_string());
        self.payload_bytes = self.payload.as_ref().map_or(0, String::len) as u64;
        self
    }

    /// What it counts for against a limit in bytes.
    pub(super) fn bytes(&self) -> u64 {
        let always = [&self.tenant, &self.action, &self.message, &self.data];
        let maybe = [&self.operation, &self.payload, &self.spill];
        let texts = always.into_iter().chain(maybe.into_iter().flatten());
        OVERHEAD_BYTES + texts.map(String::len).sum::<usize>() as u64
    }
}

/// As much of `text` as a record keeps.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

pub(super) fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Milliseconds since 1970.
pub(crate) fn now() -> u64 {
    millis(since_1970())
}

pub(crate) fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

/// RFC 3339, in UTC, with milliseconds.
pub(crate) fn rfc3339(at: u64) -> String {
    let at = SystemTime::UNIX_EPOCH + Duration::from_millis(at);
    humantime::format_rfc3339_millis(at).to_string()
}
