//! What the daemon remembers: events, incidents, operations, spilled payloads, usage roll-ups and
//! the audit trail. `docs/history.md` lists the stores and their limits.
//!
//! ```text
//! recorder ──► queue ──► writer ──► events.db, audit.db, spill/
//!                │          └─────► set-aside, while the guard refuses
//!                └────────────────► readers, who merge the queue with a database
//! ```
//!
//! The lock order is `writer`, `rolled_up`, then the queue. Only `writer` is held across I/O.

mod database;
mod operations;
mod queue;
mod reader;
mod record;
mod recorder;
mod schema;
mod set_aside;
pub(crate) mod settings;
mod spill;
mod stream;
#[cfg(test)]
mod tests;
mod usage;
mod writer;

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use awc_sqlite_guard::{Error as GuardError, Result};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{SetOnce, watch},
    time::timeout,
};

use self::{
    database::{RecordDb, read_mark},
    record::DbId,
    usage::RolledUp,
    writer::Writer,
};
pub(crate) use self::{
    operations::{Operation, OperationData, OperationState, Operations},
    queue::GAP,
    reader::{Page, Selection},
    record::{HOST, Kind, Record, clip, millis, now, rfc3339},
    recorder::{Containment, Recorder, Subscription},
    settings::Settings,
    spill::expiry as spill_expiry,
    usage::{ByTenant, Totals},
    writer::HistoryStatus,
};
use awc_sys::process::spawn_critical;

use crate::{state::State, tenant::TenantId};

/// How long a reader that arrives just after the daemon starts waits for the databases to open.
const OPENING_WAIT: Duration = Duration::from_secs(5);

/// Reads and deletes records. A method that touches a database or a payload blocks on the disk.
pub(crate) struct History {
    pub recorder: Recorder,
    /// Set when the daemon starts to stop, to end every client's wait.
    pub stopping: SetOnce<()>,
    stores: watch::Receiver<HistoryStatus>,
    writer: Arc<OnceLock<Mutex<Writer>>>,
    rolled_up: Mutex<RolledUp>,
}

/// The size of the queue, for the metrics.
pub(crate) struct QueueStats {
    pub fullest_lane_bytes: u64,
    pub records: u64,
    /// Queued records that are not in the set-aside file, and so would be lost in a crash.
    pub unsaved: u64,
    /// Records that found the queue full since the daemon started.
    pub lost: u64,
}

impl History {
    /// Starts the writer thread, without waiting for the disk.
    pub(crate) fn start(recorder: Recorder, state: State) -> io::Result<Arc<Self>> {
        let (published, stores) = watch::channel(HistoryStatus::default());
        let (writer, runtime) = (Arc::new(OnceLock::new()), Handle::current());
        let (slot, queue) = (writer.clone(), recorder.clone());
        spawn_critical("history", move || {
            let Some(policy) = runtime.block_on(state.policy()) else {
                return;
            };
            let writer = slot.get_or_init(|| Writer::new(queue.clone(), policy, published).into());
            loop {
                let sleep = Mutex::lock(writer).work();
                queue.wait_for_work(sleep);
            }
        })?;
        Ok(Arc::new(Self {
            recorder,
            stopping: SetOnce::new(),
            stores,
            writer,
            rolled_up: Mutex::default(),
        }))
    }

    /// Waits up to `OPENING_WAIT` for the writer to try the stores, so that reads see earlier runs.
    pub(crate) async fn is_open(&self) -> bool {
        let mut stores = self.stores.clone();
        let tried = stores.wait_for(|stores| stores.has_tried_opening);
        matches!(timeout(OPENING_WAIT, tried).await, Ok(Ok(_)))
    }

    pub(crate) fn stores(&self) -> HistoryStatus {
        self.stores.borrow().clone()
    }

    pub(crate) fn queue_stats(&self) -> QueueStats {
        let (saved, state) = (self.stores.borrow().saved, self.recorder.lock());
        QueueStats {
            fullest_lane_bytes: state.queue.fullest_lane_bytes(),
            records: state.queue.after(0).count() as u64,
            unsaved: state.queue.after(saved).count() as u64,
            lost: state.lost,
        }
    }

    /// Reads the records after a cursor. `wanted` must not mix events with the audit trail.
    pub(crate) fn page(&self, wanted: &Selection, after: u64) -> Result<Page> {
        let is_audit = wanted.kinds.iter().any(|kind| kind.db() == DbId::Audit);
        let db = self.db(if is_audit { DbId::Audit } else { DbId::Events })?;
        reader::page(&self.recorder, db.as_ref(), wanted, after, now())
    }

    /// Returns the operation's latest record in the operation index.
    pub(crate) fn operation(&self, id: &str) -> Result<Option<Record>> {
        reader::operation(&self.recorder, self.db(DbId::Events)?.as_ref(), id, now())
    }

    pub(crate) fn payload(&self, tenant: &TenantId, id: &str) -> io::Result<Option<Vec<u8>>> {
        spill::read(self.recorder.settings(), tenant, id, now())
    }

    /// Leaves the present values of `counters` out of the roll-ups: an earlier run counted them.
    pub(crate) fn set_usage_baseline(&self, counters: ByTenant) {
        *self.rolled_up.lock() = RolledUp(counters);
    }

    /// Queues a roll-up of each tenant's increase in `counters`. Unless `all`, small ones wait.
    pub(crate) fn roll_up(&self, counters: impl FnOnce() -> ByTenant, all: bool) {
        let mut rolled_up = self.rolled_up.lock();
        rolled_up.roll_up(&self.recorder, &counters(), all);
    }

    /// Returns the start of the roll-up period that contains `since`, and the usage from then on.
    pub(crate) fn usage(
        &self,
        since: u64,
        counters: impl FnOnce() -> ByTenant,
    ) -> Result<(u64, ByTenant)> {
        let settings = self.recorder.settings();
        let since = since.max(now().saturating_sub(millis(settings.usage_retention)));
        let rolled_up = self.rolled_up.lock();
        let mut sums = rolled_up.increases(&counters());
        let queued: Vec<_> = (self.recorder.lock().queue.after(0))
            .filter(|record| record.kind == Kind::Usage && record.at > since)
            .cloned()
            .collect();
        let (rolled, stored) = match self.db(DbId::Events)? {
            Some(db) => db.database.read(|reader| {
                // This first read fixes the transaction's view, so the lock can be released: a
                // later roll-up is not in that view, and cannot be counted twice.
                let stored = read_mark(reader, "stored")?;
                drop(rolled_up);
                Ok::<_, GuardError>((usage::sum(reader, since)?, stored))
            })?,
            None => Default::default(),
        };
        let queued = queued.iter().filter(|record| record.seq > stored);
        let queued = queued.map(|record| (record.tenant.clone(), usage::totals_of(record)));
        for (tenant, totals) in queued.chain(rolled) {
            usage::merge(&mut sums, tenant, totals);
        }
        Ok((since - since % usage::period(settings), sums))
    }

    /// Counts a tenant's records of each kind, and its spilled payloads.
    pub(crate) fn count(&self, tenant: &TenantId) -> Result<(BTreeMap<Kind, u64>, u64)> {
        let mut counts = BTreeMap::new();
        for db in self.db(DbId::Audit)?.iter().chain(&self.db(DbId::Events)?) {
            counts.extend(db.count(tenant.as_str())?);
        }
        for queued in self.recorder.lock().queue.after(0) {
            *counts.entry(queued.kind).or_default() += u64::from(queued.tenant == tenant.as_str());
        }
        let payloads = spill::list(self.recorder.settings(), Some(tenant.as_str()));
        Ok((counts, payloads.len() as u64))
    }

    /// Deletes a tenant's records, except the audit trail. Returns the number of payloads left.
    pub(crate) fn delete_tenant(
        &self,
        tenant: &TenantId,
        counters: impl FnOnce() -> ByTenant,
    ) -> Result<u64> {
        let writer = self.writer.get();
        let writer = writer.ok_or_else(|| GuardError::aborted("the history is not open yet"))?;
        let mut writer = writer.lock();
        (self.rolled_up.lock()).mark_done(tenant.as_str(), &counters());
        writer.delete_tenant(tenant)
    }

    /// Returns `None` if the database could not be created yet. Only the queue can be read then.
    fn db(&self, id: DbId) -> Result<Option<RecordDb>> {
        let stores = self.stores.borrow();
        let status = match id {
            DbId::Events => &stores.history,
            DbId::Audit => &stores.audit,
        };
        match (&status.db, &status.problem) {
            (None, Some(why)) if status.is_unreadable => Err(GuardError::aborted(why.clone())),
            (db, _) => Ok(db.clone()),
        }
    }
}
