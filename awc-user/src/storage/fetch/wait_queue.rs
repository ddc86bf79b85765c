//! Counts the cache misses that wait for the limiter, and keeps one tenant from filling the queue.
//! In a full queue, a new miss displaces the latest miss of a tenant that has at least two more.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Mutex,
};

use tokio::sync::oneshot;

use super::lock;
use crate::tenant::TenantId;

#[derive(Default)]
pub(super) struct WaitQueue(Mutex<Waiters>);

#[derive(Default)]
struct Waiters {
    tenants: HashMap<TenantId, BTreeMap<u64, oneshot::Sender<()>>>,
    length: u64,
    last_ticket: u64,
}

pub(super) struct Waiter<'q> {
    queue: &'q WaitQueue,
    tenant: &'q TenantId,
    ticket: u64,
    /// Resolves when another tenant's miss displaces this one.
    pub displaced: oneshot::Receiver<()>,
}

impl WaitQueue {
    pub(super) fn len(&self) -> u64 {
        lock(&self.0).length
    }

    pub(super) fn join<'q>(&'q self, tenant: &'q TenantId, limit: u64) -> Option<Waiter<'q>> {
        let waiters = &mut *lock(&self.0);
        if waiters.length < limit {
            waiters.length += 1;
        } else {
            let own = waiters.tenants.get(tenant).map_or(0, BTreeMap::len);
            let queues = waiters.tenants.values_mut();
            let longest = queues.max_by_key(|misses| misses.len());
            longest.filter(|misses| misses.len() > own + 1)?.pop_last();
        }
        waiters.last_ticket += 1;
        let (sender, displaced) = oneshot::channel();
        let misses = waiters.tenants.entry(tenant.clone()).or_default();
        misses.insert(waiters.last_ticket, sender);
        Some(Waiter {
            queue: self,
            tenant,
            ticket: waiters.last_ticket,
            displaced,
        })
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let waiters = &mut *lock(&self.queue.0);
        if let Some(misses) = waiters.tenants.get_mut(self.tenant)
            && misses.remove(&self.ticket).is_some()
        {
            waiters.length -= 1;
            if misses.is_empty() {
                waiters.tenants.remove(self.tenant);
            }
        }
    }
}
