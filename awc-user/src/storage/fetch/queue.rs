//! Places for misses that wait. There are never more than the limit, and no tenant can keep them all:
//! in a full queue a newcomer takes the latest place of a tenant that has at least two more.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use tokio::sync::oneshot;

use super::lock;
use crate::tenant::TenantId;

#[derive(Default)]
pub(super) struct Queue(Mutex<Places>);

#[derive(Default)]
struct Places {
    tenants: HashMap<TenantId, BTreeMap<u64, oneshot::Sender<()>>>,
    taken: u64,
    tickets: u64,
}

pub(super) struct Place<'q> {
    queue: &'q Queue,
    tenant: &'q TenantId,
    ticket: u64,
    /// Resolves when another tenant takes this place.
    pub lost: oneshot::Receiver<()>,
}

impl Queue {
    pub(super) fn len(&self) -> u64 {
        lock(&self.0).taken
    }

    pub(super) fn join<'q>(&'q self, tenant: &'q TenantId, limit: u64) -> Option<Place<'q>> {
        let places = &mut *lock(&self.0);
        if places.taken < limit {
            places.taken += 1;
        } else {
            let own = places.tenants.get(tenant).map_or(0, BTreeMap::len);
            let longest = places.tenants.values_mut().max_by_key(|line| line.len());
            longest.filter(|line| line.len() > own + 1)?.pop_last();
        }
        places.tickets += 1;
        let (keep, lost) = oneshot::channel();
        let line = places.tenants.entry(tenant.clone()).or_default();
        line.insert(places.tickets, keep);
        Some(Place {
            queue: self,
            tenant,
            ticket: places.tickets,
            lost,
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let places = &mut *lock(&self.queue.0);
        if let Some(line) = places.tenants.get_mut(self.tenant)
            && line.remove(&self.ticket).is_some()
        {
            places.taken -= 1;
            if line.is_empty() {
                places.tenants.remove(self.tenant);
            }
        }
    }
}
