//! The metrics of the history's stores, and of the operations under way.

use super::exposition::Exposition;
use crate::{
    history::{Kind, now},
    service::{
        Host,
        history::sizes::{INCIDENTS, ROUTINE, held},
    },
};

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let (status, queue) = (host.history.stores(), host.history.queue_stats());
    let (spilled, of) = (&status.spilled, |kinds| held(&status, kinds));
    let sizes = [
        ("events", of(ROUTINE)),
        ("incidents", of(INCIDENTS)),
        ("operations", of(&[Kind::Operation])),
        ("usage", of(&[Kind::Usage])),
        ("audit", of(&Kind::AUDIT)),
        ("spill", (spilled.files, spilled.bytes, 0)),
    ];
    let mut family = out.family("awc_history_records", "Records in each store.");
    (sizes.iter()).for_each(|(store, size)| family.series(&[("store", store)], size.0));
    let help = "The size of each store's records, as its limit counts them.";
    let mut family = out.family("awc_history_bytes", help);
    (sizes.iter()).for_each(|(store, size)| family.series(&[("store", store)], size.1));

    let files = [("events", &status.history), ("audit", &status.audit)];
    let help = "The size of each of the history's files; of a database, with its log.";
    let mut family = out.family("awc_history_file_bytes", help);
    (files.iter())
        .for_each(|(file, database)| family.series(&[("file", file)], database.file_bytes));
    family.series(&[("file", "set-aside")], status.set_aside_bytes);

    let age = |since: Option<u64>| now().saturating_sub(since.unwrap_or(u64::MAX)) as f64 / 1e3;
    let help = "How long the oldest expired record has waited to be deleted.";
    let mut family = out.family("awc_history_cleanup_lag_seconds", help);
    for (file, database) in files {
        family.series(&[("file", file)], age(database.stats.expires_at));
    }
    family.series(&[("file", "spill")], age(spilled.expires_at));

    let running = host.admission.running.all();
    let help = "How long the oldest running operation has run.";
    let oldest = running.iter().map(|own| own.started_at).min();
    out.single("awc_operation_oldest_age_seconds", help, age(oldest));
    let help = "Imports, checkpoints, exports and prefetches under way.";
    out.single("awc_operations_running", help, running.len());
    let help = "Records that no database has taken yet.";
    out.single("awc_history_queued_records", help, queue.records);
    let help = "Queued records that are not in the set-aside file either.";
    out.single("awc_history_unsaved_records", help, queue.unsaved);
    let help = "Records that found no room in the queue.";
    out.single("awc_history_lost_records_total", help, queue.lost);
    let help = "Payloads that should have been spilled and were not.";
    out.single("awc_history_spill_failures_total", help, spilled.failures);
}
