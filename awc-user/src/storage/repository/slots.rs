//! Limits how many long transfers run at once on this host.
//!
//! One tenant may hold every slot, but cannot lock others out by stalling: a tenant that has no
//! slot displaces the newest transfer of the tenant with the most, if that tenant has at least two.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::timeout,
};

use super::{Error, error::Result};
use crate::{
    storage::{cache::unblock, fetch::Limit},
    tenant::TenantId,
};

/// How long a displaced transfer has to clean up before the newcomer is refused after all.
const DISPLACE_WAIT: Duration = Duration::from_secs(10);

type Holders = Arc<Mutex<Vec<(TenantId, CancelToken)>>>;

pub(crate) struct Slots {
    /// The limit, in the form that a refusal reports.
    limit: Limit,
    permits: Arc<Semaphore>,
    /// The transfers, oldest first, including those that still wait for a displaced one to end.
    holders: Holders,
}

pub(crate) struct Slot {
    pub(super) token: CancelToken,
    holders: Holders,
    permit: Option<OwnedSemaphorePermit>,
}

/// Tells a transfer's thread to give up.
#[derive(Clone, Default)]
pub(super) struct CancelToken(watch::Sender<Option<Reason>>);

#[derive(Clone, Copy)]
enum Reason {
    Cancelled,
    Displaced(Limit),
}

impl Slots {
    pub(crate) fn new(key: &'static str, count: u32) -> Self {
        Self {
            limit: Limit {
                key,
                value: count.into(),
                observed: u64::from(count) + 1,
            },
            permits: Arc::new(Semaphore::new(count as usize)),
            holders: Holders::default(),
        }
    }

    pub(crate) fn in_use(&self) -> u64 {
        self.limit.value - self.permits.available_permits() as u64
    }

    pub(crate) async fn take(&self, tenant: &TenantId) -> Result<Slot> {
        let mut slot = self.enter(tenant).ok_or(Error::Full(self.limit))?;
        if slot.permit.is_none() {
            let freed = timeout(DISPLACE_WAIT, self.permits.clone().acquire_owned()).await;
            let permit = freed.ok().and_then(Result::ok);
            slot.permit = Some(permit.ok_or(Error::Full(self.limit))?);
        }
        Ok(slot)
    }

    fn enter(&self, tenant: &TenantId) -> Option<Slot> {
        let mut holders = self.holders.lock();
        let permit = self.permits.clone().try_acquire_owned().ok();
        if permit.is_none() {
            let running = || holders.iter().filter(|(_, token)| token.check().is_ok());
            let count = |tenant| running().filter(|(holder, _)| holder == tenant).count();
            let (largest, newest) = running().max_by_key(|(holder, _)| count(holder))?;
            if count(tenant) > 0 || count(largest) < 2 {
                return None;
            }
            newest.cancel(Reason::Displaced(self.limit));
        }
        let token = CancelToken::default();
        holders.push((tenant.clone(), token.clone()));
        Some(Slot {
            token,
            holders: self.holders.clone(),
            permit,
        })
    }
}

impl Slot {
    /// Runs `work` on a blocking thread, which keeps the slot until `work` has cleaned up. Dropping
    /// the future cancels the work.
    pub(super) async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&CancelToken) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _on_drop = CancelOnDrop(self.token.clone());
        unblock(move || {
            let slot = self;
            work(&slot.token).or_else(|error| slot.token.check().and(Err(error)))
        })
        .await
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.holders
            .lock()
            .retain(|(_, token)| !token.0.same_channel(&self.token.0));
    }
}

struct CancelOnDrop(CancelToken);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel(Reason::Cancelled);
    }
}

impl CancelToken {
    pub(super) fn check(&self) -> Result<()> {
        match *self.0.borrow() {
            None => Ok(()),
            Some(Reason::Cancelled) => Err(Error::Cancelled),
            Some(Reason::Displaced(limit)) => Err(Error::Displaced(limit)),
        }
    }

    /// Blocks a transfer's thread on `future`, unless the transfer is cancelled first.
    pub(super) fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let mut cancelled = self.0.subscribe();
        let outcome = tokio::runtime::Handle::current().block_on(async {
            tokio::select! {
                biased;
                _ = cancelled.wait_for(Option::is_some) => None,
                value = future => Some(value),
            }
        });
        self.check()?;
        outcome.ok_or(Error::Cancelled)
    }

    fn cancel(&self, reason: Reason) {
        self.0.send_replace(Some(reason));
    }
}
