//! History and evidence: events, operations, spilled payloads, usage roll-ups and the audit trail.
//! `docs/history.md` lists the stores and their limits.
//!
//! ```text
//! recorder ──► queue ──► scribe ──► events.db, audit.db, spill/
//!                │          └─────► set-aside, while the guard refuses
//!                └────────────────► readers, who merge the queue with a database
//! ```
//!
//! Locks are taken in the order scribe, meter, queue. Only the first is held across I/O.

mod book;
mod operations;
mod queue;
mod reading;
mod record;
mod recorder;
mod schema;
mod scribe;
mod set_aside;
pub(crate) mod settings;
mod spill;
mod stream;
#[cfg(test)]
mod tests;
mod usage;
mod witness;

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

use self::{book::mark, scribe::Scribe, usage::Meter};
pub(crate) use self::{
    operations::{Facts, Operation, Operations, Stage},
    queue::GAP,
    reading::{Page, Selection},
    record::{HOST, Kind, Record, clip, millis, now, rfc3339},
    recorder::{Bell, Containment, Recorder},
    scribe::Stores,
    settings::Settings,
    spill::expiry as spill_expiry,
    usage::{ByTenant, Totals},
    witness::{Evidence, Fact, Sight, Witness, WrittenFile},
};
use crate::{state::State, tenant::TenantId};
use awc_sys::process::spawn_vital;

/// How long a reader that arrives just after the start waits for the databases.
const OPENING_WAIT: Duration = Duration::from_secs(5);

/// The methods that are not `async` block, except where they say otherwise.
pub(crate) struct History {
    pub recorder: Recorder,
    /// Set once the daemon is stopping, so that nobody goes on waiting.
    pub stopping: SetOnce<()>,
    stores: watch::Receiver<Stores>,
    scribe: Arc<OnceLock<Mutex<Scribe>>>,
    meter: Mutex<Meter>,
}

/// The queue, for the gauges.
pub(crate) struct Backlog {
    pub fullest_lane_bytes: u64,
    pub records: u64,
    /// Those that a crash would lose.
    pub unsaved: u64,
    /// Since the start.
    pub lost: u64,
}

impl History {
    /// Waits for no disk.
    pub(crate) fn start(recorder: Recorder, state: State) -> io::Result<Arc<Self>> {
        let (published, stores) = watch::channel(Stores::default());
        let (scribe, runtime) = (Arc::new(OnceLock::new()), Handle::current());
        let (desk, inbox) = (scribe.clone(), recorder.clone());
        spawn_vital("scribe", move || {
            let Some(policy) = runtime.block_on(state.policy()) else {
                return;
            };
            let scribe = desk.get_or_init(|| Scribe::new(inbox.clone(), policy, published).into());
            loop {
                let sleep = Mutex::lock(scribe).work();
                inbox.wait(sleep);
            }
        })?;
        Ok(Arc::new(Self {
            recorder,
            stopping: SetOnce::new(),
            stores,
            scribe,
            meter: Mutex::default(),
        }))
    }

    /// Whether the stores have been looked for, so that a read finds what an earlier run left.
    pub(crate) async fn is_open(&self) -> bool {
        let mut stores = self.stores.clone();
        let tried = timeout(OPENING_WAIT, stores.wait_for(|stores| stores.has_tried));
        matches!(tried.await, Ok(Ok(_)))
    }

    /// It does no I/O.
    pub(crate) fn stores(&self) -> Stores {
        self.stores.borrow().clone()
    }

    /// It does no I/O.
    pub(crate) fn backlog(&self) -> Backlog {
        let (saved, inbox) = (self.stores.borrow().saved, self.recorder.inbox());
        Backlog {
            fullest_lane_bytes: inbox.queue.fullest_lane_bytes(),
            records: inbox.queue.after(0).count() as u64,
            unsaved: inbox.queue.after(saved).count() as u64,
            lost: inbox.lost,
        }
    }

    /// The selection is of events or of the audit trail, and not of both.
    pub(crate) fn page(&self, wanted: &Selection, after: u64) -> Result<Page> {
        let book = self.book(wanted.kinds.iter().any(|kind| kind.is_audit()))?;
        reading::page((&self.recorder, book.as_ref()), wanted, after, now())
    }

    /// An operation's entry in the index.
    pub(crate) fn operation(&self, id: &str) -> Result<Option<Record>> {
        reading::operation((&self.recorder, self.book(false)?.as_ref()), id, now())
    }

    pub(crate) fn payload(&self, tenant: &TenantId, id: &str) -> io::Result<Option<Vec<u8>>> {
        spill::read(self.recorder.settings(), (tenant, id), now())
    }

    /// Leaves what `counters` hold now out of the roll-ups: an earlier run has counted it.
    pub(crate) fn count_from(&self, counters: ByTenant) {
        *self.meter.lock() = Meter(counters);
    }

    /// Rolls up what `counters` have gained: all of it, or only what is worth a row.
    pub(crate) fn roll_up(&self, counters: impl FnOnce() -> ByTenant, all: bool) {
        let mut meter = self.meter.lock();
        meter.roll(&self.recorder, &counters(), all);
    }

    /// Each tenant's use from the start of the period that `since` is in, and when that was.
    pub(crate) fn usage(
        &self,
        since: u64,
        counters: impl FnOnce() -> ByTenant,
    ) -> Result<(u64, ByTenant)> {
        let settings = self.recorder.settings();
        let since = since.max(now().saturating_sub(millis(settings.usage_retention)));
        let meter = self.meter.lock();
        let mut sums = meter.unrolled(&counters());
        let queued: Vec<_> = (self.recorder.inbox().queue.after(0))
            .filter(|record| record.kind == Kind::Usage && record.at > since)
            .cloned()
            .collect();
        let (rolled, stored) = match self.book(false)? {
            Some(book) => book.database.read(|reader| {
                // The snapshot is taken here, so no later roll-up can be counted twice.
                let stored = mark(reader, "stored")?;
                drop(meter);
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

    /// How many records of each kind a tenant has, and how many spilled payloads.
    pub(crate) fn count(&self, tenant: &TenantId) -> Result<(BTreeMap<Kind, u64>, u64)> {
        let mut counts = BTreeMap::new();
        for book in [self.book(true)?, self.book(false)?].into_iter().flatten() {
            counts.extend(book.count(tenant.as_str())?);
        }
        for queued in self.recorder.inbox().queue.after(0) {
            *counts.entry(queued.kind).or_default() += u64::from(queued.tenant == tenant.as_str());
        }
        let payloads = spill::list(self.recorder.settings(), Some(tenant.as_str()));
        Ok((counts, payloads.len() as u64))
    }

    /// Deletes all of a tenant's records but the audit trail's. Returns how many payloads had to stay.
    pub(crate) fn forget(
        &self,
        tenant: &TenantId,
        counters: impl FnOnce() -> ByTenant,
    ) -> Result<u64> {
        let scribe = self.scribe.get();
        let scribe = scribe.ok_or_else(|| GuardError::aborted("the history is not open yet"))?;
        let mut scribe = scribe.lock();
        self.meter.lock().skip(tenant.as_str(), &counters());
        scribe.forget(tenant)
    }

    /// `None` if there is no room to create it, which leaves only the queue to be read.
    fn book(&self, is_audit: bool) -> Result<Option<book::Book>> {
        let stores = self.stores.borrow();
        let shelf = match is_audit {
            true => &stores.audit,
            false => &stores.history,
        };
        match (&shelf.book, &shelf.problem) {
            (None, Some(problem)) if shelf.is_unreadable => {
                Err(GuardError::aborted(problem.clone()))
            }
            (book, _) => Ok(book.clone()),
        }
    }
}
