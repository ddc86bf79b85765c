//! Each tenant's totals, in a bounded table.
//!
//! Nothing charged is ever dropped: what finds no row, and all that a retired row held, goes to
//! `_other`. So the sum over tenants holds, and no row's counter goes backwards.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use awc_common::Account;

use super::{
    counters::{Counters, Recent, bytes_put},
    hot_files::HotFiles,
    naming::{OTHER, Tenancy},
};

/// A tenant whose cgroup is gone gives way to any newcomer once it has been idle this long.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);
const TOP_WRITERS: usize = 5;

#[derive(Default)]
pub(super) struct Row {
    /// The cgroup that the name was last made from. A row without one is never retired.
    pub root: Option<PathBuf>,
    /// Includes waits on no watched volume, and volumes that are long gone.
    pub total: Account,
    pub volumes: BTreeMap<Arc<str>, (Account, Recent<10>)>,
    /// The part of `total`, and of each volume's account, that earlier daemons counted.
    pub carried: (Account, BTreeMap<String, Account>),
    pub files: HotFiles,
    active_at: Duration,
    /// Whether `root` existed, and the sample at which that was asked.
    exists: Option<(Duration, bool)>,
}

pub(super) struct Ledger {
    pub rows: BTreeMap<Arc<str>, Row>,
    /// How many more tenants may be named from their cgroups.
    room: usize,
}

impl Ledger {
    pub(super) fn new<'a>(fixed: impl Iterator<Item = &'a str>, max_discovered: usize) -> Self {
        Self {
            rows: fixed.map(|name| (name.into(), Row::default())).collect(),
            room: max_discovered,
        }
    }

    /// Gives these tenants rows that are never retired.
    pub(super) fn fix<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        for name in names {
            let row = self.rows.entry(name.into()).or_default();
            self.room += usize::from(row.root.take().is_some());
        }
    }

    /// `exists` says whether a cgroup is still there. It is asked only once the table is full.
    pub(super) fn charge(
        &mut self,
        now: Duration,
        tenancy: Option<&Tenancy>,
        volume: Option<&Arc<str>>,
        amount: &Account,
        exists: &impl Fn(&Path) -> bool,
    ) {
        let admitted = tenancy.filter(|tenancy| self.admit(now, tenancy, amount, exists));
        let name = admitted.map_or_else(|| OTHER.into(), |tenancy| tenancy.name.clone());
        let row = self.rows.entry(name).or_default();
        if let Some(tenancy) = admitted {
            row.root.clone_from(&tenancy.root);
        }
        row.active_at = now;
        row.total.add(amount);
        if let Some(volume) = volume {
            let (account, recent) = row.volumes.entry(volume.clone()).or_default();
            account.add(amount);
            recent.add(now, bytes_put(amount));
        }
    }

    /// The row for a tenant that has been charged already.
    pub(super) fn row(&mut self, tenancy: Option<&Tenancy>) -> &mut Row {
        let name = tenancy
            .map(|tenancy| &tenancy.name)
            .filter(|name| self.rows.contains_key(*name));
        self.rows
            .entry(name.cloned().unwrap_or_else(|| OTHER.into()))
            .or_default()
    }

    /// The row for a tenant that an earlier daemon knew, if there is still room for it.
    pub(super) fn readmit(&mut self, now: Duration, name: &str, root: Option<PathBuf>) -> &mut Row {
        let is_discovered = root.is_some() && !self.rows.contains_key(name);
        let Some(room) = self.room.checked_sub(is_discovered.into()) else {
            return self.row(None);
        };
        self.room = room;
        self.rows.entry(name.into()).or_insert_with(|| Row {
            root,
            active_at: now,
            ..Row::default()
        })
    }

    /// Whether anything has been charged at this very time.
    pub(super) fn has_changed(&self, now: Duration) -> bool {
        self.rows.values().any(|row| row.active_at == now)
    }

    /// Who put most on a volume in the last ten seconds.
    pub(super) fn top_writers(&self, now: Duration, volume: &str) -> Vec<(Arc<str>, u64)> {
        let recent = |row: &Row| Some(row.volumes.get(volume)?.1.sum(now)).filter(|&sum| sum > 0);
        let writers = self
            .rows
            .iter()
            .filter_map(|(name, row)| Some((name.clone(), recent(row)?)));
        let mut writers: Vec<_> = writers.collect();
        writers.sort_by_key(|&(_, bytes)| Reverse(bytes));
        writers.truncate(TOP_WRITERS);
        writers
    }

    fn admit(
        &mut self,
        now: Duration,
        tenancy: &Tenancy,
        amount: &Account,
        exists: &impl Fn(&Path) -> bool,
    ) -> bool {
        let Some(root) = (tenancy.root.as_ref()).filter(|_| !self.rows.contains_key(&tenancy.name))
        else {
            return true;
        };
        if let Some(room) = self.room.checked_sub(1) {
            self.room = room;
            return true;
        }
        // Writeback alone weighs nothing, so a retired tenant's last pages do not bring its name
        // back with smaller counters.
        let weight = |account: &Account| bytes_put(account).saturating_add(account.read);
        if weight(amount) == 0 {
            return false;
        }
        let gone = self.rows.iter_mut().filter_map(|(name, row)| {
            let root = row.root.as_ref()?;
            let asked = row.exists.filter(|&(at, _)| at == now);
            let (_, is_there) = *row
                .exists
                .insert(asked.unwrap_or_else(|| (now, exists(root))));
            let is_forgotten = now - row.active_at >= FORGOTTEN_AFTER;
            (!is_there).then(|| (if is_forgotten { 0 } else { weight(&row.total) }, name))
        });
        // A hog that has exited is worth more than the next short-lived job, but never more than
        // a tenant that is running.
        let Some((_, name)) = gone
            .min()
            .filter(|&(least, _)| least < weight(amount) || exists(root))
        else {
            return false;
        };
        let name = name.clone();
        self.retire(&name);
        true
    }

    fn retire(&mut self, name: &str) {
        let retired = self.rows.remove(name).unwrap_or_default();
        let other = self.row(None);
        other.total.add(&retired.total);
        for (volume, (account, _)) in retired.volumes {
            other.volumes.entry(volume).or_default().0.add(&account);
        }
        other.carried.0.add(&retired.carried.0);
        for (volume, account) in retired.carried.1 {
            other.carried.1.entry(volume).or_default().add(&account);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Cgroups whose names start with `live` exist.
    fn charge(ledger: &mut Ledger, second: u64, name: &str, dirtied: u64) {
        let tenancy = Tenancy {
            name: name.into(),
            root: Some(name.into()),
        };
        let amount = Account {
            dirtied,
            written: 1,
            ..Account::default()
        };
        let exists = |root: &Path| root.to_string_lossy().starts_with("live");
        let now = Duration::from_secs(second);
        ledger.charge(now, Some(&tenancy), Some(&"/".into()), &amount, &exists);
    }

    fn names(ledger: &Ledger) -> Vec<&str> {
        ledger.rows.keys().map(|name| &**name).collect()
    }

    #[test]
    fn a_full_table_keeps_the_running_and_the_largest() {
        let mut ledger = Ledger::new(["build"].into_iter(), 2);
        charge(&mut ledger, 1, "hog", 900);
        charge(&mut ledger, 1, "job1", 5);
        charge(&mut ledger, 2, "job2", 5);
        assert_eq!(names(&ledger), ["_other", "build", "hog", "job1"]);
        charge(&mut ledger, 3, "live1", 1);
        assert_eq!(names(&ledger), ["_other", "build", "hog", "live1"]);
        charge(&mut ledger, 4, "live2", 1);
        charge(&mut ledger, 5, "live3", 9999);
        assert_eq!(names(&ledger), ["_other", "build", "live1", "live2"]);
    }

    #[test]
    fn a_long_gone_tenant_gives_way_to_anyone_but_late_writeback() {
        let mut ledger = Ledger::new([].into_iter(), 1);
        charge(&mut ledger, 1, "hog", 900);
        charge(&mut ledger, 4000, "flushed", 0);
        assert_eq!(names(&ledger), ["_other", "hog"]);
        charge(&mut ledger, 4000, "job", 1);
        assert_eq!(names(&ledger), ["_other", "job"]);
    }

    #[test]
    fn what_an_earlier_daemon_counted_stays_so_when_its_row_retires() {
        let mut ledger = Ledger::new([].into_iter(), 1);
        charge(&mut ledger, 1, "hog", 900);
        let hog = ledger.rows.get_mut("hog").unwrap();
        hog.carried = (hog.total, [("/".into(), hog.total)].into());
        charge(&mut ledger, 2, "live", 1);
        let (total, volumes) = &ledger.rows[OTHER].carried;
        assert_eq!((total.dirtied, volumes["/"].dirtied), (900, 900));
    }

    #[test]
    fn top_writers_are_those_of_the_last_ten_seconds() {
        let mut ledger = Ledger::new([].into_iter(), 9);
        charge(&mut ledger, 100, "earlier", 900);
        charge(&mut ledger, 110, "small", 1);
        charge(&mut ledger, 111, "large", 2);
        let writers = ledger.top_writers(Duration::from_secs(111), "/");
        assert_eq!(writers, [("large".into(), 2), ("small".into(), 1)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn totals_hold_and_rows_stay_bounded_and_never_shrink(
            charges in prop::collection::vec(("(live|gone)[a-f]", 0..50u64), 1..100),
        ) {
            let mut ledger = Ledger::new([].into_iter(), 3);
            let (mut expected, mut before) = (0, BTreeMap::new());
            for (second, (name, bytes)) in (0..).zip(charges) {
                charge(&mut ledger, second, &name, bytes);
                expected += bytes;
                let rows = ledger.rows.iter();
                let after: BTreeMap<_, _> = rows.map(|(name, row)| (name.clone(), row.volumes["/"].0.dirtied)).collect();
                prop_assert!(after.len() <= 4);
                prop_assert_eq!(after.values().sum::<u64>(), expected);
                prop_assert!(after.iter().all(|(name, now)| before.get(name).is_none_or(|then| then <= now)));
                before = after;
            }
        }
    }
}
