//! The limits of each store, and how a stream's retention follows from them.

use std::{path::PathBuf, time::Duration};

use super::Kind;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub directory: PathBuf,
    /// Whether events, the operation index and roll-ups stay in memory. The audit trail never does.
    pub in_memory: bool,
    pub max_messages: u64,
    pub idle_expiry: Duration,
    pub max_incident_messages: u64,
    pub incident_retention: Duration,
    pub max_indexed_operations: u64,
    pub operation_retention: Duration,
    pub max_usage_rows: u64,
    pub usage_retention: Duration,
    pub max_bytes: u64,
    pub max_payload_bytes: u64,
    /// The limit of each lane of the queue.
    pub max_queued_bytes: u64,
    pub set_aside_bytes: u64,
    pub rules: Vec<RetentionRule>,
    pub spill: Spill,
    pub audit: Audit,
}

/// A `[[history.retention]]` entry.
#[derive(Clone, Debug)]
pub(crate) struct RetentionRule {
    pub tenant: Option<String>,
    pub kind: Option<Kind>,
    pub max_messages: Option<u64>,
    pub expiry: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Spill {
    /// If this is `None`, nothing is spilled.
    pub threshold_bytes: Option<u64>,
    pub directory: PathBuf,
    pub expiry: Duration,
    pub max_bytes: u64,
    pub accept_unmanaged_retention: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Audit {
    pub max_records: u64,
    pub max_refusals: u64,
    pub retention: Duration,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Retention {
    pub max_messages: u64,
    pub lifetime: Duration,
    /// Whether the whole stream expires `lifetime` after its last append, not each record by age.
    pub expires_when_idle: bool,
}

impl Settings {
    pub(super) fn retention(&self, tenant: &str, kind: Kind) -> Retention {
        let audit = &self.audit;
        let (max_messages, lifetime) = match kind {
            Kind::Change | Kind::Intervention => (audit.max_records, audit.retention),
            Kind::Refusal => (audit.max_refusals, audit.retention),
            Kind::Incident | Kind::Containment => {
                (self.max_incident_messages, self.incident_retention)
            }
            // The index has two records for each operation: its start and its end.
            Kind::Operation => (2 * self.max_indexed_operations, self.operation_retention),
            _ => (self.max_messages, self.idle_expiry),
        };
        let is_routine = Kind::EVENTS.contains(&kind) && !kind.is_priority();
        let mut rules: Vec<_> = (self.rules.iter())
            .filter(|rule| rule.tenant.as_ref().is_none_or(|own| own == tenant))
            .filter(|rule| rule.kind.map_or(is_routine, |own| own == kind))
            .collect();
        // The most specific rule comes first: tenant and kind, then tenant, then kind.
        rules.sort_by_key(|rule| (rule.tenant.is_none(), rule.kind.is_none()));
        Retention {
            max_messages: (rules.iter().find_map(|rule| rule.max_messages)).unwrap_or(max_messages),
            lifetime: (rules.iter().find_map(|rule| rule.expiry)).unwrap_or(lifetime),
            expires_when_idle: is_routine,
        }
    }
}
