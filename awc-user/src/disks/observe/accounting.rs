//! Moves what the probes have counted into the ledger, and keeps their maps from filling.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use awc_common::{
    Account, AccountKey, FIRST_KEYED_ACCOUNT, FileKey, NO_VOLUME, WrittenFile, overflow_account,
};
use aya::maps::PerCpuValues;

use super::{
    carry, cgroups::Cgroups, counters::Counters, devices::VolumeNames, hot_files::HotFile,
    ledger::Ledger, probes::AccountMaps,
};
use awc_sys::{bpf::Plain, memory::Memo};

/// An account is closed once idle, never while in use, because a probe that has looked it up
/// may be about to add to it.
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// A cgroup has no name for a moment while it is being removed. One that has had none for this
/// long is charged to `_other`.
const NAMELESS_FOR: Duration = Duration::from_millis(900);

/// What the ledger has been told of one account.
#[derive(Default)]
struct Seen {
    charged: Account,
    changed_at: Duration,
    nameless_since: Option<Duration>,
}

/// An account as it stood when it was read.
struct Reading {
    number: u16,
    /// `None` for an overflow account.
    cgroup: Option<u64>,
    volume: u16,
    counters: Account,
}

pub(super) struct Accounting {
    maps: AccountMaps,
    seen: HashMap<u16, Box<Seen>>,
    pub cgroups: Cgroups,
    pub ledger: Ledger,
    /// Where the ledger is left for the next daemon.
    pub memo: Option<Memo>,
    pub sampled_at: Duration,
    /// Accounts that were open after the last sample.
    pub entries: usize,
}

impl Accounting {
    pub(super) fn new(maps: AccountMaps, cgroups: Cgroups, ledger: Ledger) -> Self {
        Self {
            maps,
            seen: HashMap::new(),
            cgroups,
            ledger,
            memo: None,
            sampled_at: Duration::ZERO,
            entries: 0,
        }
    }

    /// `in_use` gives the accounts with something outstanding, and their unfinished waits, so
    /// that a tenant's stall grows during a hang and not only after it.
    pub(super) fn sample(
        &mut self,
        now: Duration,
        volumes: &VolumeNames,
        in_use: impl FnOnce() -> HashMap<u64, u64>,
    ) {
        self.sampled_at = now;
        // Files before accounts, so that each file's tenant has been charged.
        let files = self.take_files();
        let readings = self.read_accounts(volumes);
        // After the accounts: a wait that ends in between is then late, not counted twice.
        let in_use = in_use();
        self.take_removals();

        let is_crowded = readings.len() > self.maps.keys.len() / 8;
        self.entries = 0;
        for mut reading in readings {
            let waited = in_use.get(&reading.number.into());
            reading.counters.wait_ns += waited.unwrap_or(&0);
            let idle = now - self.charge(now, &reading, volumes);
            let is_idle = idle >= IDLE_AFTER || (is_crowded && !idle.is_zero());
            match self.place(reading.number) {
                Some(place) if is_idle && waited.is_none() => {
                    self.close(now, place, reading, volumes)
                }
                Some(_) => self.entries += 1,
                None => {}
            }
        }
        self.seen.shrink_to(self.seen.len() * 2);
        for row in self.ledger.rows.values_mut() {
            row.volumes.retain(|path, _| volumes.has_path(path));
        }
        if let Some(memo) = self.memo.as_mut().filter(|_| self.ledger.has_changed(now)) {
            carry::save(&self.ledger, memo);
        }

        for (key, file) in files {
            if let Some((path, mount)) = volumes.get(key.account.volume()) {
                let tenancy = self.cgroups.tenancy(key.account.cgroup());
                let file = HotFile::new(path.clone(), mount, key.inode, &file);
                self.ledger.row(tenancy.as_deref()).files.record(now, file);
            }
        }
    }

    fn take_removals(&mut self) {
        let removals = self.maps.removed.iter().flatten();
        let removals: Vec<_> = removals.map(|(id, removed)| (id, removed.0)).collect();
        for (id, _) in &removals {
            let _ = self.maps.removed.remove(id);
        }
        self.cgroups.note_removals(removals);
    }

    fn take_files(&mut self) -> Vec<(FileKey, WrittenFile)> {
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

    fn read_accounts(&self, volumes: &VolumeNames) -> Vec<Reading> {
        let places = (FIRST_KEYED_ACCOUNT..).zip(self.maps.keys);
        let keys = places.map(|(number, place)| (number, AccountKey(place.load(SeqCst))));
        let keyed = keys.filter(|(_, key)| key.0 != 0);
        let keyed = keyed.map(|(number, key)| (number, Some(key.cgroup()), key.volume()));
        let overflow = volumes.slots().chain([NO_VOLUME]);
        let overflow = overflow.map(|volume| (overflow_account(volume), None, volume));
        let read = |(number, cgroup, volume)| {
            Some(Reading {
                number,
                cgroup,
                volume,
                counters: self.read(number)?.0,
            })
        };
        keyed.chain(overflow).filter_map(read).collect()
    }

    /// The sum over the CPUs, and how many there are.
    fn read(&self, number: u16) -> Option<(Account, usize)> {
        let cpus = self.maps.accounts.get(&number.into(), 0).ok()?;
        Some((Account::sum(cpus.iter().map(|part| part.0)), cpus.len()))
    }

    fn place(&self, number: u16) -> Option<&'static AtomicU64> {
        self.maps
            .keys
            .get(usize::from(number.checked_sub(FIRST_KEYED_ACCOUNT)?))
    }

    /// Charges what is new in an account, and returns when it last changed.
    fn charge(&mut self, now: Duration, reading: &Reading, volumes: &VolumeNames) -> Duration {
        let seen = self.seen.entry(reading.number).or_insert_with(|| {
            Box::new(Seen {
                changed_at: now,
                ..Seen::default()
            })
        });
        let amount = reading.counters.since(&seen.charged);
        if amount == Account::default() {
            return seen.changed_at;
        }
        seen.changed_at = now;
        let tenancy = reading.cgroup.map(|id| self.cgroups.tenancy(id));
        if tenancy == Some(None) && now - *seen.nameless_since.get_or_insert(now) < NAMELESS_FOR {
            return now;
        }
        seen.charged.add(&amount);
        let (tenancy, volume) = (tenancy.flatten(), volumes.path(reading.volume));
        let exists = |root: &_| self.cgroups.hierarchy.exists(root);
        (self.ledger).charge(now, tenancy.as_deref(), volume, &amount, &exists);
        now
    }

    /// Takes the key away first, so that new events open another account, and then charges
    /// whatever came in since the reading.
    fn close(
        &mut self,
        now: Duration,
        place: &AtomicU64,
        mut reading: Reading,
        volumes: &VolumeNames,
    ) {
        let key = place.swap(AccountKey::CLOSING.0, SeqCst);
        let mut clear = || {
            let (counters, cpus) = self.read(reading.number)?;
            reading.counters = counters;
            self.charge(now, &reading, volumes);
            let zeros = PerCpuValues::try_from(vec![Plain(Account::default()); cpus]).ok()?;
            self.maps
                .accounts
                .set(reading.number.into(), zeros, 0)
                .ok()?;
            self.seen.remove(&reading.number)
        };
        place.store(if clear().is_some() { 0 } else { key }, SeqCst);
    }
}
