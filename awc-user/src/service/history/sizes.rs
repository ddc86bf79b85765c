//! How much each store of the history holds, as last published. Nothing here touches the disk.

use crate::{
    history::{HistoryStatus, Kind},
    quota::{Limit, limits},
    service::{caller::Scope, host::Host},
};

pub(crate) const ROUTINE: &[Kind] = &[
    Kind::Progress,
    Kind::Result,
    Kind::Error,
    Kind::State,
    Kind::Note,
];
pub(crate) const INCIDENTS: &[Kind] = &[Kind::Incident, Kind::Containment];
const CHANGES: &[Kind] = &[Kind::Change, Kind::Intervention];

/// Returns the records of these kinds, their bytes, and the records in their longest stream.
pub(crate) fn held(status: &HistoryStatus, kinds: &[Kind]) -> (u64, u64, u64) {
    let all = (status.history.stats.kinds.iter()).chain(&status.audit.stats.kinds);
    let own = all.filter(|(kind, _)| kinds.contains(kind));
    own.fold((0, 0, 0), |sum, (_, own)| {
        (sum.0 + own.0, sum.1 + own.1, sum.2.max(own.2))
    })
}

/// These figures are over all tenants, so only the operator gets them.
pub(in crate::service) fn limits_in_use(host: &Host, scope: &Scope) -> Vec<(&'static Limit, u64)> {
    let Scope::All = scope else {
        return Vec::new();
    };
    let (status, queue) = (host.history.stores(), host.history.queue_stats());
    let of = |kinds| held(&status, kinds);
    let index = of(&[Kind::Operation]);
    vec![
        (limits::MESSAGES, of(ROUTINE).2),
        (limits::INCIDENT_MESSAGES, of(INCIDENTS).2),
        (limits::INDEXED_OPERATIONS, index.2.div_ceil(2)),
        (limits::USAGE_ROWS, of(&[Kind::Usage]).0),
        (limits::HISTORY_BYTES, of(&Kind::EVENTS).1 + index.1),
        (limits::QUEUED_BYTES, queue.fullest_lane_bytes),
        (limits::SET_ASIDE_BYTES, status.set_aside_bytes),
        (limits::SPILL_BYTES, status.spilled.bytes),
        (limits::AUDIT_RECORDS, of(CHANGES).2),
        (limits::AUDIT_REFUSALS, of(&[Kind::Refusal]).2),
        (limits::AUDIT_BYTES, of(&Kind::AUDIT).1),
    ]
}
