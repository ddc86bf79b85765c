//! What each tenant has added to each volume, read in microseconds and without waiting for the
//! accounting, whose lock a caller of the API may hold.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicU64, atomic::Ordering::Relaxed},
};

use awc_common::{Account, AccountKey, FIRST_KEYED_ACCOUNT};
use aya::maps::{MapData, PerCpuArray};

use super::{Observer, Subtrees, cgroups::Cgroups, counters::Counters, naming::Tenancy};
use awc_sys::{block::DeviceNumber, bpf::Plain, cgroup::Hierarchy};

/// A second handle on the accounts, only for reading.
pub(super) struct Tap {
    pub keys: &'static [AtomicU64],
    pub accounts: PerCpuArray<MapData, Plain<Account>>,
}

/// What one cgroup did on one volume since the last reading.
pub(crate) struct Activity {
    pub tenant: Arc<str>,
    pub volume: DeviceNumber,
    pub counters: Account,
}

pub(crate) struct Meter {
    observer: Arc<Observer>,
    cgroups: Cgroups,
    /// By the account's number and key, since a number is used again.
    seen: HashMap<(u16, AccountKey), Box<Seen>>,
}

#[derive(Default)]
struct Seen {
    tenancy: Option<Arc<Tenancy>>,
    counters: Account,
}

impl Meter {
    pub(crate) fn new(
        observer: Arc<Observer>,
        hierarchy: Hierarchy,
        tenants: Vec<Subtrees>,
    ) -> Self {
        Self {
            observer,
            cgroups: Cgroups::new(hierarchy, tenants),
            seen: HashMap::new(),
        }
    }

    pub(crate) fn rename(&mut self, tenants: Vec<Subtrees>) {
        self.cgroups.rename(tenants);
        self.seen.values_mut().for_each(|seen| seen.tenancy = None);
    }

    /// Only for tenants that are configured or run in a workspace, and that `is_wanted` accepts.
    pub(crate) fn read(&mut self, is_wanted: impl Fn(&str) -> bool) -> Vec<Activity> {
        let Observer {
            tap,
            accounting,
            devices,
            ..
        } = &*self.observer;
        let (mut before, mut found) = (std::mem::take(&mut self.seen), Vec::new());
        for (index, place) in tap.keys.iter().enumerate() {
            let key = AccountKey(place.load(Relaxed));
            if key.0 & 1 == 0 {
                continue;
            }
            let number = FIRST_KEYED_ACCOUNT + u16::try_from(index).unwrap_or(0);
            let seen = before.remove(&(number, key)).unwrap_or_default();
            let seen = self.seen.entry((number, key)).or_insert(seen);
            // Only the accounting learns the names of cgroups that have been removed.
            let removed = || {
                accounting
                    .as_ref()?
                    .try_lock()?
                    .cgroups
                    .tenancy(key.cgroup())
            };
            if seen.tenancy.is_none() {
                seen.tenancy = self.cgroups.tenancy(key.cgroup()).or_else(removed);
            }
            let wanted = (seen.tenancy.as_ref())
                .filter(|tenancy| tenancy.root.is_none() && is_wanted(&tenancy.name));
            let read = |tenancy| Some((tenancy, tap.accounts.get(&number.into(), 0).ok()?));
            let Some((tenancy, cpus)) = wanted.and_then(read) else {
                continue;
            };
            let total = Account::sum(cpus.iter().map(|part| part.0));
            let mut earlier = std::mem::replace(&mut seen.counters, total);
            // It was closed as idle, and opened again.
            if earlier.since(&total) != Account::default() {
                earlier = Account::default();
            }
            if total != earlier
                && let Some(volume) = devices.read().volume_device(key.volume().into())
            {
                found.push(Activity {
                    tenant: tenancy.name.clone(),
                    volume,
                    counters: total.since(&earlier),
                });
            }
        }
        found
    }
}
