//! Who made one volume grow, and with which files, over any period that ends now.
//!
//! Growth is kept in buckets of time. Old buckets are merged, so that a bucket is about an eighth of
//! its age long, and a month takes about two hundred of them.

use std::{
    cmp::Reverse,
    collections::HashMap,
    ops::{AddAssign, Index},
    path::Path,
    sync::Arc,
    time::Duration,
};

use awc_common::Account;

use crate::{disks::containment::Resource, tenant::OTHER};

/// A bucket's age is at least this many times its length, unless it lasts only a second.
const AGE_TO_LENGTH: u32 = 8;
const KEPT_FOR: Duration = Duration::from_hours(30 * 24);
/// A finished bucket keeps the tenants and the files that changed most. Other tenants become `_other`.
const TENANTS_IN_A_BUCKET: usize = 64;
const FILES_IN_A_BUCKET: usize = 32;

/// What was added less what was given back. Either figure can be negative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Net {
    pub bytes: i64,
    pub inodes: i64,
}

impl Net {
    pub(crate) fn of(account: &Account) -> Self {
        let net = |added: u64, released| added.wrapping_sub(released).cast_signed();
        Self {
            bytes: net(account.grown, account.shrunk),
            inodes: net(account.inodes_created, account.inodes_deleted),
        }
    }

    /// Compares bytes and inodes in one figure, to decide which tenants a bucket keeps.
    fn weight(self) -> u64 {
        let inodes = self.inodes.unsigned_abs();
        self.bytes.unsigned_abs() + inodes * awc_common::INODE_COST
    }
}

impl AddAssign for Net {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.inodes += other.inodes;
    }
}

impl Index<Resource> for Net {
    type Output = i64;

    fn index(&self, resource: Resource) -> &i64 {
        match resource {
            Resource::Bytes => &self.bytes,
            Resource::Inodes => &self.inodes,
        }
    }
}

/// The net growth that one tenant caused in one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct GrownFile {
    pub tenant: Arc<str>,
    pub inode: u64,
    pub generation: u32,
    /// The latest path that the probes saw. The file may since have been renamed or deleted.
    pub path: Option<Arc<Path>>,
    pub pid: u32,
    pub bytes: i64,
}

/// A volume's growth over a period that ends now.
#[derive(Clone, Debug, Default)]
pub(crate) struct GrowthSum {
    /// How far back the growth that was counted goes.
    pub period: Duration,
    /// The tenants that grew or shrank, with the most bytes first.
    pub tenants: Vec<(Arc<str>, Net)>,
    /// The files that grew or shrank most, with the most bytes first.
    pub files: Vec<GrownFile>,
}

#[derive(Default)]
struct Bucket {
    from: Duration,
    to: Duration,
    tenants: HashMap<Arc<str>, Net>,
    files: HashMap<(Arc<str>, u64, u32), GrownFile>,
}

/// The buckets, oldest first. A time in which nothing grew has none.
#[derive(Default)]
pub(super) struct GrowthHistory(Vec<Bucket>);

impl GrowthHistory {
    pub(super) fn add_tenant(&mut self, now: Duration, tenant: Arc<str>, net: Net) {
        *self.current(now).tenants.entry(tenant).or_default() += net;
    }

    pub(super) fn add_file(&mut self, now: Duration, file: GrownFile) {
        self.current(now).add_file(file, false);
    }

    /// The growth of the last `window`.
    pub(super) fn within(&self, now: Duration, window: Duration) -> GrowthSum {
        let start = now.saturating_sub(window);
        self.sum(now, |bucket, _| {
            let inside = bucket.to.saturating_sub(start);
            (!inside.is_zero()).then(|| inside.div_duration_f64(bucket.to - bucket.from))
        })
    }

    /// The latest growth that adds up to `amount` of `resource`, or all growth if there is less.
    pub(super) fn latest(&self, now: Duration, resource: Resource, amount: u64) -> GrowthSum {
        self.sum(now, |bucket, so_far| {
            let wanted = amount as f64 - so_far.total(resource) as f64;
            // A fraction of a bucket is rounded, and so can fall a little short of the amount.
            let is_reached = wanted <= amount as f64 / 100.0;
            (!is_reached).then(|| wanted / bucket.total(resource).max(1) as f64)
        })
    }

    /// Adds up buckets from the newest. `part` gets each with the sum so far, and returns the
    /// fraction of the bucket to add, or `None` to stop.
    fn sum(&self, now: Duration, part: impl Fn(&Bucket, &Bucket) -> Option<f64>) -> GrowthSum {
        let (mut sum, mut period) = (Bucket::default(), Duration::ZERO);
        for bucket in self.0.iter().rev() {
            let Some(part) = part(bucket, &sum) else {
                break;
            };
            sum.add_older(bucket, part.min(1.0));
            period = now.saturating_sub(bucket.from);
            if part < 1.0 {
                break;
            }
        }
        let mut tenants = Vec::from_iter(sum.tenants);
        tenants.retain(|(_, net)| *net != Net::default());
        tenants.sort_by_key(|(name, net)| (Reverse(net.bytes), name.clone()));
        let mut files = Vec::from_iter(sum.files.into_values().filter(|file| file.bytes != 0));
        files.sort_by_key(|file| (Reverse(file.bytes), file.inode));
        GrowthSum {
            period,
            tenants,
            files,
        }
    }

    fn current(&mut self, now: Duration) -> &mut Bucket {
        if self.0.last().is_none_or(|bucket| bucket.to <= now) {
            self.compact(now);
            self.0.push(Bucket {
                from: now,
                to: now + Duration::from_secs(1),
                ..Bucket::default()
            });
        }
        self.0.last_mut().expect("a bucket has just been added")
    }

    fn compact(&mut self, now: Duration) {
        self.0.retain(|bucket| bucket.to + KEPT_FOR > now);
        self.0.last_mut().into_iter().for_each(Bucket::trim);
        self.0.dedup_by(|newer, older| {
            let is_merged = (newer.to - older.from) * AGE_TO_LENGTH <= now - newer.to;
            if is_merged {
                newer.add_older(older, 1.0);
                newer.from = older.from;
                newer.trim();
                std::mem::swap(newer, older);
            }
            is_merged
        });
    }
}

impl Bucket {
    fn total(&self, resource: Resource) -> i64 {
        self.tenants.values().map(|net| net[resource]).sum()
    }

    fn add_older(&mut self, older: &Self, part: f64) {
        // `part` is at most 1, so the product fits.
        #[allow(clippy::cast_possible_truncation)]
        let scaled = |amount: i64| (amount as f64 * part).round() as i64;
        for (tenant, net) in &older.tenants {
            *self.tenants.entry(tenant.clone()).or_default() += Net {
                bytes: scaled(net.bytes),
                inodes: scaled(net.inodes),
            };
        }
        for mut file in older.files.values().cloned() {
            file.bytes = scaled(file.bytes);
            self.add_file(file, true);
        }
    }

    /// A file keeps the newest path and pid that are known. A deletion is seen without a path.
    fn add_file(&mut self, file: GrownFile, is_older: bool) {
        let key = (file.tenant.clone(), file.inode, file.generation);
        let Some(known) = self.files.get_mut(&key) else {
            self.files.insert(key, file);
            return;
        };
        known.bytes += file.bytes;
        if file.path.is_some() && (known.path.is_none() || !is_older) {
            (known.path, known.pid) = (file.path, file.pid);
        }
    }

    fn trim(&mut self) {
        let mut tenants = Vec::from_iter(self.tenants.drain());
        tenants.retain(|(_, net)| *net != Net::default());
        tenants.sort_by_key(|(_, net)| Reverse(net.weight()));
        for (rank, (tenant, net)) in tenants.into_iter().enumerate() {
            let is_kept = rank < TENANTS_IN_A_BUCKET;
            let name = if is_kept { tenant } else { OTHER.into() };
            *self.tenants.entry(name).or_default() += net;
        }
        let mut files = Vec::from_iter(self.files.drain().filter(|(_, file)| file.bytes != 0));
        files.sort_by_key(|(_, file)| Reverse(file.bytes.unsigned_abs()));
        self.files = files.into_iter().take(FILES_IN_A_BUCKET).collect();
        self.tenants.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn add(history: &mut GrowthHistory, second: u64, tenant: &str, bytes: i64) {
        history.add_tenant(at(second), tenant.into(), Net { bytes, inodes: 0 });
    }

    fn bytes(sum: &GrowthSum) -> Vec<(&str, i64)> {
        Vec::from_iter(sum.tenants.iter().map(|(name, net)| (&**name, net.bytes)))
    }

    #[test]
    fn a_week_of_growth_fits_in_few_buckets_and_keeps_its_sum() {
        let (mut history, week) = (GrowthHistory::default(), 7 * 24 * 3600);
        (0..week / 60).for_each(|minute| add(&mut history, minute * 60, "log", 10));
        assert!(history.0.len() < 150, "{}", history.0.len());
        let all = history.within(at(week), at(2 * week));
        assert_eq!(bytes(&all), [("log", 100_800)]);
        let day = history.within(at(week), at(24 * 3600)).tenants[0].1.bytes;
        assert!((14_300..14_500).contains(&day), "{day}");
    }

    #[test]
    fn the_latest_growth_skips_what_was_given_back_and_stops_at_the_amount() {
        let mut history = GrowthHistory::default();
        add(&mut history, 10, "old", 5000);
        add(&mut history, 20, "log", 200);
        add(&mut history, 25, "build", 90);
        add(&mut history, 26, "build", -90);
        let latest = history.latest(at(30), Resource::Bytes, 250);
        assert_eq!(bytes(&latest), [("log", 200), ("old", 50)]);
    }

    #[test]
    fn tenants_beyond_the_bound_count_as_other() {
        let mut history = GrowthHistory::default();
        (1..=100).for_each(|size| add(&mut history, 1, &format!("job{size}"), size));
        add(&mut history, 2, "job100", 1);
        let sum = history.within(at(3), at(60));
        assert_eq!(bytes(&sum)[..2], [(OTHER, 36 * 37 / 2), ("job100", 101)]);
    }

    #[test]
    fn a_file_that_shrank_keeps_the_path_under_which_it_grew() {
        let file = |path: Option<&str>, bytes| GrownFile {
            tenant: "log".into(),
            inode: 7,
            generation: 1,
            path: path.map(|path| Path::new(path).into()),
            pid: 1,
            bytes,
        };
        let mut history = GrowthHistory::default();
        history.add_file(at(1), file(Some("/a"), 500));
        history.add_file(at(2), file(Some("/b"), 100));
        history.add_file(at(3), file(None, -200));
        assert_eq!(history.within(at(4), at(9)).files, [file(Some("/b"), 400)]);
    }
}
