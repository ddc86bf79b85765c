//! The gauges of each store, from what the scribe last published. Nothing here touches the disk.

use crate::{
    api::{Host, caller::Scope, exposition::Exposition},
    history::{Kind, Stores, now},
    quota::{Limit, limits},
};

const ROUTINE: &[Kind] = &[
    Kind::Progress,
    Kind::Result,
    Kind::Error,
    Kind::State,
    Kind::Note,
];
const INCIDENTS: &[Kind] = &[Kind::Incident, Kind::Containment];
const CHANGES: &[Kind] = &[Kind::Change, Kind::Intervention];

/// Messages, bytes, and the messages of the longest stream.
fn held(stores: &Stores, kinds: &[Kind]) -> (u64, u64, u64) {
    let all = (stores.history.survey.kinds.iter()).chain(&stores.audit.survey.kinds);
    let own = all.filter(|(kind, _)| kinds.contains(kind));
    own.fold((0, 0, 0), |sum, (_, own)| {
        (sum.0 + own.0, sum.1 + own.1, sum.2.max(own.2))
    })
}

/// These figures are over all tenants, so only the operator gets them.
pub(in crate::api) fn usage(host: &Host, scope: &Scope) -> Vec<(&'static Limit, u64)> {
    let Scope::All = scope else {
        return Vec::new();
    };
    let stores = host.history.stores();
    let of = |kinds| held(&stores, kinds);
    let index = of(&[Kind::Operation]);
    vec![
        (limits::MESSAGES, of(ROUTINE).2),
        (limits::INCIDENT_MESSAGES, of(INCIDENTS).2),
        (limits::INDEXED_OPERATIONS, index.2.div_ceil(2)),
        (limits::USAGE_ROWS, of(&[Kind::Usage]).0),
        (limits::HISTORY_BYTES, of(&Kind::EVENTS).1 + index.1),
        (
            limits::QUEUED_BYTES,
            host.history.backlog().fullest_lane_bytes,
        ),
        (limits::SET_ASIDE_BYTES, stores.set_aside_bytes),
        (limits::SPILL_BYTES, stores.spilled.bytes),
        (limits::AUDIT_RECORDS, of(CHANGES).2),
        (limits::AUDIT_REFUSALS, of(&[Kind::Refusal]).2),
        (limits::AUDIT_BYTES, of(&Kind::AUDIT).1),
    ]
}

pub(in crate::api) fn render(out: &mut Exposition, host: &Host) {
    let (stores, backlog) = (host.history.stores(), host.history.backlog());
    let (spilled, of) = (&stores.spilled, |kinds| held(&stores, kinds));
    let sizes = [
        ("events", of(ROUTINE)),
        ("incidents", of(INCIDENTS)),
        ("operations", of(&[Kind::Operation])),
        ("usage", of(&[Kind::Usage])),
        ("audit", of(&Kind::AUDIT)),
        ("spill", (spilled.files, spilled.bytes, 0)),
    ];
    let mut family = out.family("awc_history_records", "gauge", "Records in each store.");
    (sizes.iter()).for_each(|(store, size)| family.series(&[("store", store)], size.0));
    let help = "The size of each store's records, as its limit counts them.";
    let mut family = out.family("awc_history_bytes", "gauge", help);
    (sizes.iter()).for_each(|(store, size)| family.series(&[("store", store)], size.1));

    let files = [("events", &stores.history), ("audit", &stores.audit)];
    let help = "The size of each of the history's files; of a database, with its log.";
    let mut family = out.family("awc_history_file_bytes", "gauge", help);
    (files.iter()).for_each(|(file, shelf)| family.series(&[("file", file)], shelf.file_bytes));
    family.series(&[("file", "set-aside")], stores.set_aside_bytes);

    let age = |since: Option<u64>| now().saturating_sub(since.unwrap_or(u64::MAX)) as f64 / 1e3;
    let help = "How long the oldest expired record has waited to be deleted.";
    let mut family = out.family("awc_history_cleanup_lag_seconds", "gauge", help);
    for (file, shelf) in files {
        family.series(&[("file", file)], age(shelf.survey.expires_at));
    }
    family.series(&[("file", "spill")], age(spilled.expires_at));

    let running = host.admission.running.all();
    let help = "How long the oldest running operation has run.";
    (out.family("awc_operation_oldest_age_seconds", "gauge", help))
        .series(&[], age(running.iter().map(|own| own.started_at).min()));
    for (name, kind, help, value) in [
        (
            "awc_operations_running",
            "gauge",
            "Imports, checkpoints, exports and prefetches under way.",
            running.len() as u64,
        ),
        (
            "awc_history_queued_records",
            "gauge",
            "Records that no database has taken yet.",
            backlog.records,
        ),
        (
            "awc_history_unsaved_records",
            "gauge",
            "Queued records that have not been set aside either.",
            backlog.unsaved,
        ),
        (
            "awc_history_lost_records_total",
            "counter",
            "Records that found no room in the queue.",
            backlog.lost,
        ),
        (
            "awc_history_spill_failures_total",
            "counter",
            "Payloads that should have been spilled and were not.",
            spilled.failures,
        ),
    ] {
        out.family(name, kind, help).series(&[], value);
    }
}
