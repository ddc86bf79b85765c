//! Moves what the probes have counted into the ledger, and keeps their maps from filling.

use std::{collections::HashMap, sync::Arc, time::Duration};

use awc_common::{Account, AccountKey, NO_VOLUME};
use aya::maps::PerCpuValues;

use super::{
    cgroups::Cgroups, counters::Counters, devices::VolumeNames, hot_files::HotFile, ledger::Ledger,
    probes::AccountMaps,
};
use crate::sys::bpf::Plain;

/// An account is removed once idle, never while in use, because what a probe adds between the
/// last reading and the removal is lost.
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// Stands for the overflow map in an account's key. The kernel gives no cgroup this id.
const OVERFLOW_CGROUP: u64 = u64::MAX;

/// What the ledger has been told of one account.
#[derive(Default)]
struct Seen {
    charged: Account,
    changed_at: Duration,
    /// Its cgroup had no name at the last sample. That happens for a moment during a removal.
    was_nameless: bool,
}

pub(super) struct Accounting {
    maps: AccountMaps,
    capacity: usize,
    seen: HashMap<AccountKey, Box<Seen>>,
    pub cgroups: Cgroups,
    pub ledger: Ledger,
    pub sampled_at: Duration,
    /// Entries in the accounts map after the last sample.
    pub entries: usize,
}

impl Accounting {
    pub(super) fn new(
        maps: AccountMaps,
        capacity: usize,
        cgroups: Cgroups,
        ledger: Ledger,
    ) -> Self {
        Self {
            maps,
            capacity,
            seen: HashMap::new(),
            cgroups,
            ledger,
            sampled_at: Duration::ZERO,
            entries: 0,
        }
    }

    /// `waiting` gives the nanoseconds of the waits that have not ended yet, so that a tenant's
    /// stall grows during a hang and not only after it.
    pub(super) fn sample(
        &mut self,
        now: Duration,
        volumes: &VolumeNames,
        waiting: impl FnOnce() -> HashMap<AccountKey, u64>,
    ) {
        self.sampled_at = now;
        // Files before accounts, so that each file's tenant has been charged.
        let files = self.take_files();
        let mut accounts = self.read_accounts(volumes);
        // After the accounts: a wait that ends in between is then late, not counted twice.
        for (key, ns) in waiting() {
            accounts.entry(key).or_default().wait_ns += ns;
        }
        let removals: Vec<_> = self
            .maps
            .removed
            .iter()
            .flatten()
            .map(|(id, removed)| (id, removed.0))
            .collect();
        for (id, _) in &removals {
            let _ = self.maps.removed.remove(id);
        }
        self.cgroups.note_removals(removals);

        let is_crowded = accounts.len() > self.capacity / 4;
        self.entries = 0;
        for (key, account) in accounts {
            let changed_at = self.charge(now, key, &account, volumes.path(key.volume));
            let is_idle = now - changed_at >= IDLE_AFTER || (is_crowded && changed_at < now);
            if key.cgroup == OVERFLOW_CGROUP {
                continue;
            } else if is_idle {
                self.close(now, key, volumes);
            } else {
                self.entries += 1;
            }
        }
        // What is left over here is a wait that never became an account.
        self.seen.retain(|key, seen| {
            key.cgroup == OVERFLOW_CGROUP
                || now - seen.changed_at < IDLE_AFTER
                || self.maps.accounts.get(&Plain(*key), 0).is_ok()
        });
        self.seen.shrink_to(self.seen.len() * 2);
        for row in self.ledger.rows.values_mut() {
            row.volumes.retain(|path, _| volumes.has_path(path));
        }

        for (key, file) in files {
            if let Some((path, mount)) = volumes.get(key.account.volume) {
                let tenancy = self.cgroups.tenancy(key.account.cgroup);
                let file = HotFile::new(path.clone(), mount, key.inode, &file);
                self.ledger.row(tenancy.as_deref()).files.record(now, file);
            }
        }
    }

    fn take_files(&mut self) -> Vec<(awc_common::FileKey, awc_common::WrittenFile)> {
        // An entry that is evicted under the iterator sends it back to the start.
        let keys = self.maps.files.keys().flatten().take(4096);
        let keys: Vec<_> = keys.collect();
        let take = |key: Plain<_>| {
            let file = self
                .maps
                .files
                .get(&key, 0)
                .ok()
                .filter(|file| file.0.bytes > 0)?;
            let _ = self.maps.files.remove(&key);
            Some((key.0, file.0))
        };
        keys.into_iter().filter_map(take).collect()
    }

    fn read_accounts(&self, volumes: &VolumeNames) -> HashMap<AccountKey, Box<Account>> {
        let accounts = self
            .maps
            .accounts
            .iter()
            .flatten()
            .map(|(key, cpus)| (key.0, cpus));
        let overflow = volumes.slots().chain([NO_VOLUME]).filter_map(|slot| {
            let key = AccountKey {
                cgroup: OVERFLOW_CGROUP,
                volume: slot.into(),
            };
            Some((key, self.maps.overflow.get(&slot.into(), 0).ok()?))
        });
        (accounts.chain(overflow))
            .map(|(key, cpus)| (key, Box::new(over_cpus(&cpus))))
            .collect()
    }

    /// Charges what is new in an account, and returns when it last changed.
    fn charge(
        &mut self,
        now: Duration,
        key: AccountKey,
        account: &Account,
        volume: Option<&Arc<str>>,
    ) -> Duration {
        let seen = self.seen.entry(key).or_default();
        let amount = account.since(&seen.charged);
        if amount == Account::default() {
            return seen.changed_at;
        }
        seen.changed_at = now;
        let tenancy = self.cgroups.tenancy(key.cgroup);
        if tenancy.is_none() && key.cgroup != OVERFLOW_CGROUP && !seen.was_nameless {
            seen.was_nameless = true;
            return now;
        }
        seen.charged.add(&amount);
        let exists = |root: &_| self.cgroups.hierarchy.exists(root);
        self.ledger
            .charge(now, tenancy.as_deref(), volume, &amount, &exists);
        now
    }

    /// Removes an account, unless it has come back to life during this sample.
    fn close(&mut self, now: Duration, key: AccountKey, volumes: &VolumeNames) {
        if let Ok(cpus) = self.maps.accounts.get(&Plain(key), 0) {
            if self.charge(now, key, &over_cpus(&cpus), volumes.path(key.volume)) == now {
                return;
            }
            let _ = self.maps.accounts.remove(&Plain(key));
        }
        self.seen.remove(&key);
    }
}

fn over_cpus(cpus: &PerCpuValues<Plain<Account>>) -> Account {
    Account::sum(cpus.iter().map(|account| account.0))
}
