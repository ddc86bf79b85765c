//! The entry points. An uncontended claim touches only the atomics of [`Usage`]. Every other claim
//! takes the queue's lock, which is never held while a waker runs.

use std::{
    fmt,
    sync::{Arc, PoisonError},
    task::Waker,
};

use crate::{
    Claim, Gate, Lane, Load, Permit, Refusal, Settings, SettingsError, Snapshot, TenantKey,
    claim::Demand,
    gates,
    parked::Parked,
    queue::Queue,
    sync::{Mutex, MutexGuard},
    usage::Usage,
};

const WAKE_BATCH: usize = 8;

/// Admits operations. Clones share one set of limits, across threads and tokio runtimes.
#[derive(Clone)]
pub struct Governor(Arc<Shared>);

struct Shared {
    settings: Settings,
    usage: Usage,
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
            usage: Usage::new(settings.max_concurrency, settings.memory_budget_bytes),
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

    /// The settings that the governor was built with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Every gauge and counter.
    pub fn snapshot(&self) -> Snapshot {
        let (queue, usage) = (self.lock(), self.usage());
        let (slots, memory_bytes) = (usage.slots(), usage.bytes());
        Snapshot {
            limit: queue.controller.limit(),
            running: slots.running(),
            waiting: queue.waiting.total(),
            memory_bytes,
            overdrawn_bytes: memory_bytes.saturating_sub(usage.budget),
            overdrafts: usage.overdrafts(),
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
            running: self.usage().running_for(tenant),
            waiting: queue.waiting.by_tenant[tenant.index()].into(),
        }
    }

    /// The lock-free path. Its refusal is discarded, because the contended path checks again.
    #[inline]
    pub(crate) fn take_uncontended(&self, demand: Demand) -> bool {
        let usage = self.usage();
        let taken = usage.take(demand, |slots| {
            if slots.is_queued() {
                return Err(Refusal::new(Gate::Waiters, 0u64, 0u64));
            }
            gates::concurrency(slots, usage.counter, demand)
        });
        taken.is_ok()
    }

    #[cold]
    fn take_contended(&self, claim: Claim<'_>) -> Result<(), Refusal> {
        self.with_queue(|queue, usage| {
            let verdict = queue.admit(usage, claim.demand());
            verdict.inspect_err(|&refusal| queue.count_refusal(claim, refusal))
        })
    }

    #[inline]
    pub(crate) fn release(&self, demand: Demand) {
        if self.usage().release(demand).is_queued() {
            self.dispatch();
        }
    }

    /// Always dispatches: with no slot to release, it does not see the flag that says claims wait.
    #[cold]
    pub(crate) fn release_memory(&self, bytes: u64) {
        self.usage().shrink(bytes);
        self.dispatch();
    }

    #[cold]
    fn dispatch(&self) {
        self.with_queue(Queue::dispatch);
    }

    /// Runs `change` with the lock-free path disabled, then wakes the waiters that it admitted.
    pub(crate) fn with_queue<T>(&self, change: impl FnOnce(&mut Queue, &Usage) -> T) -> T {
        let (mut queue, usage) = (self.lock(), self.usage());
        usage.set_queued(true);
        let result = change(&mut queue, usage);
        // Below the counter the controller must see zero waits too, so the flag stays set.
        if queue.waiting.total() == 0 && queue.controller.limit() == usage.counter {
            usage.set_queued(false);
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

    /// Ignores poison: no caller's code runs under the lock, and releases must work during a panic.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn usage(&self) -> &Usage {
        &self.0.usage
    }
}

impl fmt::Debug for Governor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Governor").field(&self.snapshot()).finish()
    }
}
