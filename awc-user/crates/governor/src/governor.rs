//! The entry points. An uncontended claim touches only the ledger's atomics; anything else goes
//! through the queue's lock, which is never held while a waker runs.

use std::{
    fmt,
    sync::{Arc, PoisonError},
    task::Waker,
};

use crate::{
    Claim, Gate, Lane, Load, Permit, Refusal, Settings, SettingsError, Snapshot, TenantKey,
    claim::Demand,
    gates,
    ledger::Ledger,
    parked::Parked,
    queue::Queue,
    sync::{Mutex, MutexGuard},
};

const WAKE_BATCH: usize = 8;

/// Admits operations. Clones share one set of limits, across threads and tokio runtimes.
#[derive(Clone)]
pub struct Governor(Arc<Shared>);

struct Shared {
    settings: Settings,
    ledger: Ledger,
    queue: Mutex<Queue>,
}

impl Governor {
    /// Builds a governor, allocating all the memory it will ever use.
    ///
    /// # Errors
    ///
    /// See [`Settings::validate`].
    pub fn new(settings: Settings) -> Result<Self, SettingsError> {
        settings.validate()?;
        Ok(Self(Arc::new(Shared {
            ledger: Ledger::new(settings.max_concurrency, settings.memory_budget_bytes),
            queue: Mutex::new(Queue::new(&settings)),
            settings,
        })))
    }

    /// Admits the claim now or refuses it. Needs no runtime.
    ///
    /// # Errors
    ///
    /// The first gate that the claim failed. The refusal is final and counted, so use
    /// [`admit`](Self::admit) to wait.
    #[inline]
    pub fn try_admit(&self, claim: Claim<'_>) -> Result<Permit<'_>, Refusal> {
        let demand = claim.demand();
        if !self.take_uncontended(demand) {
            self.take_contended(claim)?;
        }
        Ok(Permit::new(self, demand))
    }

    /// Admits the claim, parking it for up to [`Settings::park_deadline`]. A parked claim holds no
    /// slot, and dropping the future at any point leaves nothing behind.
    ///
    /// # Errors
    ///
    /// At once, if a bound on waiters is reached or the refusal [is permanent](Refusal::is_permanent).
    /// Otherwise at the deadline.
    ///
    /// # Panics
    ///
    /// If it has to park outside a tokio runtime that has time enabled.
    pub async fn admit(&self, claim: Claim<'_>) -> Result<Permit<'_>, Refusal> {
        let demand = claim.demand();
        if !self.take_uncontended(demand)
            && let Some(mut parked) = Parked::unless_admitted(self, claim)?
        {
            let deadline = self.0.settings.park_deadline;
            if tokio::time::timeout(deadline, &mut parked).await.is_err() {
                parked.expire()?;
            }
        }
        Ok(Permit::new(self, demand))
    }

    /// The settings it was built with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Every gauge and counter.
    pub fn snapshot(&self) -> Snapshot {
        let (queue, ledger) = (self.lock(), self.ledger());
        let (slots, memory_bytes) = (ledger.slots(), ledger.bytes());
        Snapshot {
            limit: queue.controller.limit(),
            running: slots.running(),
            waiting: queue.waiting.total(),
            memory_bytes,
            overdrawn_bytes: memory_bytes.saturating_sub(ledger.budget),
            overdrafts: ledger.overdrafts(),
            lanes: std::array::from_fn(|lane| Load {
                running: slots.in_lane(Lane::ALL[lane]),
                waiting: queue.waiting.by_lane[lane],
            }),
            ..queue.counters
        }
    }

    /// Gauges for one tenant. Its key can go to another tenant once both are zero.
    pub fn tenant_load(&self, tenant: TenantKey) -> Load {
        let queue = self.lock();
        Load {
            running: self.ledger().running_for(tenant),
            waiting: queue.waiting.by_tenant[tenant.index()].into(),
        }
    }

    /// The refusal is dropped: the contended path judges the claim again and has the last word.
    #[inline]
    pub(crate) fn take_uncontended(&self, demand: Demand) -> bool {
        let ledger = self.ledger();
        let taken = ledger.take(demand, |slots| {
            if slots.is_queued() {
                return Err(Refusal::new(Gate::Waiters, 0u64, 0u64));
            }
            gates::concurrency(slots, ledger.ceiling, demand)
        });
        taken.is_ok()
    }

    #[cold]
    fn take_contended(&self, claim: Claim<'_>) -> Result<(), Refusal> {
        self.with_queue(|queue, ledger| {
            let verdict = queue.admit(ledger, claim.demand());
            verdict.inspect_err(|&refusal| queue.shed(claim, refusal))
        })
    }

    #[inline]
    pub(crate) fn release(&self, demand: Demand) {
        if self.ledger().release(demand).is_queued() {
            self.dispatch();
        }
    }

    /// With no slot there is no word to learn of waiters from, so it always dispatches.
    #[cold]
    pub(crate) fn release_memory(&self, bytes: u64) {
        self.ledger().shrink(bytes);
        self.dispatch();
    }

    #[cold]
    fn dispatch(&self) {
        self.with_queue(Queue::dispatch);
    }

    /// Runs `change` with the uncontended path shut, then wakes whoever it admitted.
    pub(crate) fn with_queue<T>(&self, change: impl FnOnce(&mut Queue, &Ledger) -> T) -> T {
        let (mut queue, ledger) = (self.lock(), self.ledger());
        ledger.set_queued(true);
        let result = change(&mut queue, ledger);
        // Below the ceiling the controller needs to see zero waits, so the path stays shut.
        if queue.waiting.total() == 0 && queue.controller.limit() == ledger.ceiling {
            ledger.set_queued(false);
        }
        loop {
            let mut batch = [const { None }; WAKE_BATCH];
            let more = queue.take_wakers(&mut batch);
            drop(queue);
            batch.into_iter().flatten().for_each(Waker::wake);
            if !more {
                return result;
            }
            queue = self.lock();
        }
    }

    /// No caller's code runs under the lock, and releases must go on during a panic.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }
}

impl fmt::Debug for Governor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Governor").field(&self.snapshot()).finish()
    }
}
