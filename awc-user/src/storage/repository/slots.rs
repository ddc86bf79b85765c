//! How many long transfers run at once on this host.
//!
//! One tenant may have every slot, but cannot keep them from the others by stalling: a tenant with
//! none takes the newest slot of whoever has most, if that is at least two.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::timeout,
};

use super::Error;
use crate::{
    storage::{
        cache::unblock,
        fetch::{Limit, lock},
    },
    tenant::TenantId,
};

/// How long a displaced transfer has to clean up before the newcomer is refused after all.
const HANDOVER: Duration = Duration::from_secs(10);

type Holders = Arc<Mutex<Vec<(TenantId, Halt)>>>;

pub(crate) struct Slots {
    /// As a refusal reports it.
    full: Limit,
    room: Arc<Semaphore>,
    /// Oldest first. One that is waiting for a handover is here already.
    holders: Holders,
}

pub(crate) struct Slot {
    halt: Halt,
    holders: Holders,
    permit: Option<OwnedSemaphorePermit>,
}

/// Tells a transfer's thread to give up.
#[derive(Clone, Default)]
pub(super) struct Halt(watch::Sender<Option<Reason>>);

#[derive(Clone, Copy)]
enum Reason {
    Cancelled,
    Displaced(Limit),
}

impl Slots {
    pub(crate) fn new(key: &'static str, count: u32) -> Self {
        Self {
            full: Limit {
                key,
                value: count.into(),
                observed: u64::from(count) + 1,
            },
            room: Arc::new(Semaphore::new(count as usize)),
            holders: Holders::default(),
        }
    }

    pub(crate) fn in_use(&self) -> u64 {
        self.full.value - self.room.available_permits() as u64
    }

    pub(crate) async fn take(&self, tenant: &TenantId) -> Result<Slot, Error> {
        let mut slot = self.enter(tenant).ok_or(Error::Full(self.full))?;
        if slot.permit.is_none() {
            let handover = timeout(HANDOVER, self.room.clone().acquire_owned()).await;
            slot.permit = Some(
                handover
                    .ok()
                    .and_then(Result::ok)
                    .ok_or(Error::Full(self.full))?,
            );
        }
        Ok(slot)
    }

    fn enter(&self, tenant: &TenantId) -> Option<Slot> {
        let mut holders = lock(&self.holders);
        let permit = self.room.clone().try_acquire_owned().ok();
        if permit.is_none() {
            let running = || holders.iter().filter(|(_, halt)| halt.check().is_ok());
            let count = |tenant| running().filter(|(holder, _)| holder == tenant).count();
            let (largest, newest) = running().max_by_key(|(holder, _)| count(holder))?;
            if count(tenant) > 0 || count(largest) < 2 {
                return None;
            }
            newest.set(Reason::Displaced(self.full));
        }
        let halt = Halt::default();
        holders.push((tenant.clone(), halt.clone()));
        Some(Slot {
            halt,
            holders: self.holders.clone(),
            permit,
        })
    }
}

impl Slot {
    pub(super) fn halt(&self) -> &Halt {
        &self.halt
    }

    /// Runs `work` on a thread of its own, which keeps the slot until it has cleaned up. Dropping
    /// the future halts it.
    pub(super) async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&Halt) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let _on_drop = Cancel(self.halt.clone());
        unblock(move || {
            let slot = self;
            work(&slot.halt).or_else(|error| slot.halt.check().and(Err(error)))
        })
        .await
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.holders).retain(|(_, halt)| !halt.0.same_channel(&self.halt.0));
    }
}

struct Cancel(Halt);

impl Drop for Cancel {
    fn drop(&mut self) {
        self.0.set(Reason::Cancelled);
    }
}

impl Halt {
    pub(super) fn check(&self) -> Result<(), Error> {
        match *self.0.borrow() {
            None => Ok(()),
            Some(Reason::Cancelled) => Err(Error::Cancelled),
            Some(Reason::Displaced(limit)) => Err(Error::Displaced(limit)),
        }
    }

    /// Blocks a transfer's thread on `future`, unless it is halted first.
    pub(super) fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let mut halted = self.0.subscribe();
        let outcome = tokio::runtime::Handle::current().block_on(async {
            tokio::select! {
                biased;
                _ = halted.wait_for(Option::is_some) => None,
                value = future => Some(value),
            }
        });
        self.check()?;
        outcome.ok_or(Error::Cancelled)
    }

    fn set(&self, reason: Reason) {
        self.0.send_replace(Some(reason));
    }
}
