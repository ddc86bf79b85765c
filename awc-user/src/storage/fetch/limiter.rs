//! Admission of fetches. Everyone takes the tenant's rate, the tenant's slot, the host's slot and
//! bytes in that order, so a tenant never has more than its own slots in line for the host's. A
//! semaphore hands what is released to its waiters, which is why prefetch cannot overtake demand.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::pace::Pace;
use super::queue::Queue;
use super::{Limit, Refusal, Settings, lock};
use crate::tenant::TenantId;

pub(crate) struct Limiter {
    settings: Settings,
    slots: Bound,
    prefetch_slots: Bound,
    bytes: Bound,
    queue: Queue,
    lanes: Mutex<HashMap<TenantId, Arc<Lane>>>,
    tally: Arc<Tally>,
}

/// The first three are gauges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counters {
    pub queued: u64,
    pub in_flight: u64,
    pub bytes_in_flight: u64,
    pub demand_admitted: u64,
    pub prefetch_admitted: u64,
    pub prefetch_throttled: u64,
    pub queued_refused: u64,
}

#[derive(Default)]
struct Tally {
    in_flight: AtomicU64,
    bytes_in_flight: AtomicU64,
    demand_admitted: AtomicU64,
    prefetch_admitted: AtomicU64,
    prefetch_throttled: AtomicU64,
    queued_refused: AtomicU64,
}

struct Lane {
    slots: Bound,
    /// Held from the wait until admission, so that a cancelled fetch is charged nothing.
    pace: Option<tokio::sync::Mutex<Pace>>,
}

/// Leave to run one fetch.
#[must_use]
pub(crate) struct Permit {
    bytes: u64,
    tally: Arc<Tally>,
    _held: [OwnedSemaphorePermit; 3],
    _prefetch_slot: Option<OwnedSemaphorePermit>,
    _lane: Arc<Lane>,
}

impl Limiter {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            slots: Bound::new("cache.max_remote_fetches", settings.max_remote_fetches),
            prefetch_slots: Bound::new("cache.max_prefetch_fetches", settings.max_prefetch_fetches),
            bytes: Bound::new("cache.max_bytes_in_flight", settings.max_bytes_in_flight),
            queue: Queue::default(),
            lanes: Mutex::default(),
            tally: Arc::default(),
            settings,
        }
    }

    /// Waits for room. A fetch larger than the byte budget takes all of it and runs alone.
    pub(crate) async fn demand(
        &self,
        tenant: &TenantId,
        size: Option<u64>,
    ) -> Result<Permit, Refusal> {
        let bytes = size.unwrap_or(self.settings.default_size_reservation);
        let lane = self.lane(tenant);
        let permit = match self.try_admit(&lane, bytes, None) {
            Ok(permit) => permit,
            Err(_) => {
                let limit = self.settings.max_queued_misses.into();
                let mut place = self
                    .queue
                    .join(tenant, limit)
                    .ok_or_else(|| self.saturated())?;
                tokio::select! {
                    biased;
                    permit = self.admit(&lane, bytes) => permit,
                    _ = &mut place.lost => return Err(self.saturated()),
                }
            }
        };
        self.tally.demand_admitted.fetch_add(1, Relaxed);
        Ok(permit)
    }

    /// Never waits.
    pub(crate) fn prefetch(&self, tenant: &TenantId, size: Option<u64>) -> Result<Permit, Refusal> {
        let bytes = size.unwrap_or(self.settings.default_size_reservation);
        let admitted = self.prefetch_slots.try_take(1).and_then(|slot| {
            if bytes > self.bytes.value {
                return Err(self.bytes.limit(bytes));
            }
            self.try_admit(&self.lane(tenant), bytes, Some(slot))
        });
        let counter = match admitted {
            Ok(_) => &self.tally.prefetch_admitted,
            Err(_) => &self.tally.prefetch_throttled,
        };
        counter.fetch_add(1, Relaxed);
        admitted.map_err(Refusal::Throttled)
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            queued: self.queue.len(),
            in_flight: self.tally.in_flight.load(Relaxed),
            bytes_in_flight: self.tally.bytes_in_flight.load(Relaxed),
            demand_admitted: self.tally.demand_admitted.load(Relaxed),
            prefetch_admitted: self.tally.prefetch_admitted.load(Relaxed),
            prefetch_throttled: self.tally.prefetch_throttled.load(Relaxed),
            queued_refused: self.tally.queued_refused.load(Relaxed),
        }
    }

    async fn admit(&self, lane: &Arc<Lane>, bytes: u64) -> Permit {
        let mut pace = None;
        if let Some(turn) = &lane.pace {
            let wait = pace.insert(turn.lock().await).wait(bytes);
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
        }
        let held = [
            lane.slots.take(1).await,
            self.slots.take(1).await,
            self.bytes.take(bytes).await,
        ];
        self.permit(lane, bytes, pace.as_deref_mut(), held, None)
    }

    fn try_admit(
        &self,
        lane: &Arc<Lane>,
        bytes: u64,
        prefetch_slot: Option<OwnedSemaphorePermit>,
    ) -> Result<Permit, Limit> {
        let value = self.settings.max_fetch_bytes_per_second_per_tenant;
        let too_fast = |spent: u64| Limit {
            key: "cache.max_fetch_bytes_per_second_per_tenant",
            value,
            observed: spent.saturating_add(bytes),
        };
        // Whoever has the turn is waiting to spend what the bucket holds.
        let turn = lane.pace.as_ref().map(|turn| turn.try_lock());
        let mut pace = turn.transpose().map_err(|_| too_fast(value))?;
        if let Some(pace) = &pace
            && !pace.wait(bytes).is_zero()
        {
            return Err(too_fast(pace.spent()));
        }
        let held = [
            lane.slots.try_take(1)?,
            self.slots.try_take(1)?,
            self.bytes.try_take(bytes)?,
        ];
        Ok(self.permit(lane, bytes, pace.as_deref_mut(), held, prefetch_slot))
    }

    fn permit(
        &self,
        lane: &Arc<Lane>,
        bytes: u64,
        pace: Option<&mut Pace>,
        held: [OwnedSemaphorePermit; 3],
        prefetch_slot: Option<OwnedSemaphorePermit>,
    ) -> Permit {
        if let Some(pace) = pace {
            pace.charge(bytes);
        }
        self.tally.in_flight.fetch_add(1, Relaxed);
        self.tally.bytes_in_flight.fetch_add(bytes, Relaxed);
        Permit {
            bytes,
            tally: Arc::clone(&self.tally),
            _held: held,
            _prefetch_slot: prefetch_slot,
            _lane: Arc::clone(lane),
        }
    }

    fn saturated(&self) -> Refusal {
        self.tally.queued_refused.fetch_add(1, Relaxed);
        let value = self.settings.max_queued_misses.into();
        Refusal::Saturated(Limit {
            key: "cache.max_queued_misses",
            value,
            observed: value + 1,
        })
    }

    fn lane(&self, tenant: &TenantId) -> Arc<Lane> {
        let mut lanes = lock(&self.lanes);
        if let Some(lane) = lanes.get(tenant) {
            return Arc::clone(lane);
        }
        // A lane that nobody holds and that owes nothing is the same as a new one.
        lanes.retain(|_, lane| {
            Arc::get_mut(lane).is_none_or(|idle| {
                idle.pace
                    .as_mut()
                    .is_some_and(|pace| pace.get_mut().spent() > 0)
            })
        });
        let lane = Arc::new(Lane {
            slots: Bound::new(
                "cache.max_remote_fetches_per_tenant",
                self.settings.max_remote_fetches_per_tenant,
            ),
            pace: Pace::new(self.settings.max_fetch_bytes_per_second_per_tenant).map(Into::into),
        });
        lanes.insert(tenant.clone(), Arc::clone(&lane));
        lane
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.tally.in_flight.fetch_sub(1, Relaxed);
        self.tally.bytes_in_flight.fetch_sub(self.bytes, Relaxed);
    }
}

/// A semaphore that knows its key.
struct Bound {
    key: &'static str,
    value: u64,
    room: Arc<Semaphore>,
}

impl Bound {
    fn new(key: &'static str, value: impl Into<u64>) -> Self {
        let permits = usize::try_from(value.into()).unwrap_or(usize::MAX);
        let permits = permits.clamp(1, Semaphore::MAX_PERMITS);
        Self {
            key,
            value: permits as u64,
            room: Arc::new(Semaphore::new(permits)),
        }
    }

    async fn take(&self, amount: u64) -> OwnedSemaphorePermit {
        let taken = Arc::clone(&self.room).acquire_many_owned(self.permits(amount));
        taken.await.expect("nothing closes the semaphore")
    }

    fn try_take(&self, amount: u64) -> Result<OwnedSemaphorePermit, Limit> {
        let taken = Arc::clone(&self.room).try_acquire_many_owned(self.permits(amount));
        taken.map_err(|_| self.limit(amount))
    }

    fn permits(&self, amount: u64) -> u32 {
        amount.min(self.value).try_into().unwrap_or(u32::MAX)
    }

    fn limit(&self, wanted: u64) -> Limit {
        let taken = self.value - self.room.available_permits() as u64;
        Limit {
            key: self.key,
            value: self.value,
            observed: taken.saturating_add(wanted),
        }
    }
}
