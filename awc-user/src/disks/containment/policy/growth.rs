//! Decides which tenant is taking a volume towards emergency.
//!
//! At or below the level 3 threshold, a tenant is frozen when `taken >= free - emergency`. `taken`
//! is its growth since level 3 began, or over about the last ten seconds if that is more. So a fast
//! writer stops at level 3, a slow one half way, at level 4, and space is left for the others.

use std::time::Duration;

use awc_sys::space::Space;

use super::{Delta, Resource};
use crate::disks::pressure::Thresholds;

/// Recent growth decays by half in this time.
const HALF_LIFE: Duration = Duration::from_secs(7);
/// Space that was granted to an `fallocate` is set aside for this long, or until it is allocated.
pub(crate) const GRANT_LIFETIME: Duration = Duration::from_secs(1);

/// A volume's free bytes or inodes, with the two thresholds between which tenants are frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disks::containment) struct Headroom {
    pub resource: Resource,
    pub free: u64,
    pub level_3: u64,
    pub emergency: u64,
}

impl Headroom {
    /// The thresholds for inodes are the same fractions of their total as those for bytes, and an
    /// eighth at most. Returns `None` for inodes if the filesystem reports no total.
    pub(crate) fn of(resource: Resource, space: &Space, thresholds: &Thresholds) -> Option<Self> {
        let [_, _, mut level_3, _, mut emergency] = thresholds.bytes;
        let mut free = space.free_bytes;
        if resource == Resource::Inodes {
            let inodes = space.inodes?;
            let scale = space.total_bytes.max(level_3.saturating_mul(8)).max(1);
            let scaled = |bytes| u128::from(inodes.total) * u128::from(bytes) / u128::from(scale);
            [level_3, emergency] =
                [level_3, emergency].map(|at| scaled(at).try_into().unwrap_or(0));
            free = inodes.free;
        }
        Some(Self {
            resource,
            free,
            level_3,
            emergency,
        })
    }

    fn above_emergency(&self) -> u64 {
        self.free.saturating_sub(self.emergency)
    }

    fn has_recovered(&self) -> bool {
        self.free > self.level_3.saturating_add(self.level_3 / 20)
    }

    /// How much any tenant may grow after level 3 has begun, whatever it did before.
    fn allowance(&self) -> u64 {
        let usual = self.level_3.saturating_sub(self.emergency) / 64;
        match self.above_emergency() {
            0 => usual.min(self.resource.tolerance()),
            _ => usual,
        }
    }

    /// Whether there is enough free to thaw a tenant that was frozen for having taken this much.
    pub(crate) fn can_thaw(&self, taken: u64) -> bool {
        self.has_recovered() || self.above_emergency() / 2 > taken.saturating_add(self.allowance())
    }

    /// How many bytes the probes may count before the volume must be read again.
    pub(crate) fn budget(&self) -> u64 {
        let half_way = self.free.saturating_sub(self.level_3) / 2;
        let least = self.allowance().max(self.resource.tolerance() / 4);
        self.resource.in_budget_bytes(half_way.max(least))
    }
}

/// The time from one reading of a volume to the next.
#[derive(Clone, Copy, Debug)]
pub(in crate::disks::containment) struct Interval {
    pub now: Duration,
    pub elapsed: Duration,
    pub free_before: u64,
    pub headroom: Headroom,
    /// Whether the filesystem allocates space ahead of a growing file, as XFS does.
    pub preallocates: bool,
    /// Whether the probes count what a tenant deletes.
    pub sees_releases: bool,
}

/// One tenant's growth on one volume, in one resource.
#[derive(Debug, Default)]
pub(in crate::disks::containment) struct Growth {
    recent: f64,
    since_level_3: u64,
    /// Writes that the probes have counted and the volume has not shown yet. The probes are read
    /// after the volume, so the next reading may be the first to show them.
    unconfirmed: u64,
    /// Space that the volume has lost ahead of this tenant's writes.
    preallocated: u64,
    /// How much was subtracted from `since_level_3` for space that anybody may have freed.
    provisional_credit: u64,
    /// The expiry time and the remaining amount of each grant to an `fallocate`.
    grants: Vec<(Duration, u64)>,
}

impl Growth {
    /// Returns how much the tenant grew. The probes can overstate growth, as when a file with holes
    /// is rewritten, so growth counts only as far as the volume has lost space.
    pub(crate) fn advance(&mut self, interval: &Interval, delta: Delta) -> u64 {
        self.use_up_grants(interval.now, delta.added);
        let (headroom, free_before) = (interval.headroom, interval.free_before);
        let added = delta.added.saturating_sub(delta.released);
        let lost = free_before.saturating_sub(headroom.free) + self.preallocated;
        let counted = added + self.unconfirmed;
        let grown = counted.min(lost);
        self.unconfirmed = added.min(counted - grown);

        // The probes do not see every deletion, so freed space is credited to each tenant that is
        // writing. The credit is revoked when another tenant takes the space. Otherwise, that
        // tenant's temporary files would cancel a runaway writer's growth again and again.
        let freed = headroom.free.saturating_sub(free_before);
        let released = delta.released.saturating_sub(delta.added);
        let shrunk = released.max(if counted > 0 { freed } else { 0 });
        let earned = match interval.sees_releases {
            true => released.saturating_sub(self.since_level_3),
            // The freed space may have been this tenant's own, which it is now writing again.
            false => grown,
        };
        let credit = self.provisional_credit.saturating_sub(earned);
        let revoked = credit.min(free_before.saturating_sub(headroom.free + grown));
        self.since_level_3 += revoked;
        let new_credit = shrunk.min(self.since_level_3).saturating_sub(released);
        self.provisional_credit = credit - revoked + new_credit;

        let decay = 0.5f64.powf(interval.elapsed.div_duration_f64(HALF_LIFE));
        self.recent = (self.recent * decay + grown as f64 - shrunk as f64).max(0.0);
        if headroom.has_recovered() {
            (self.since_level_3, self.provisional_credit) = (0, 0);
        } else if headroom.free <= headroom.level_3 {
            self.since_level_3 += grown;
        }
        self.since_level_3 = self.since_level_3.saturating_sub(shrunk);
        if interval.preallocates {
            self.preallocated = (lost - grown).saturating_sub(freed).min(self.taken());
        }
        grown
    }

    // `recent` is a sum of sizes that is never negative, so it fits.
    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
    pub(crate) fn taken(&self) -> u64 {
        self.since_level_3.max(self.recent as u64)
    }

    pub(crate) fn is_to_blame(&self, headroom: &Headroom) -> bool {
        headroom.free <= headroom.level_3
            && self.since_level_3 > headroom.allowance()
            && self.taken() >= headroom.above_emergency()
    }

    /// The most that the tenant could allocate at once without being frozen for it. `all_pending`
    /// is the sum of [`Self::pending`] over all tenants.
    pub(crate) fn max_grant(&self, headroom: &Headroom, all_pending: u64) -> u64 {
        let free = headroom.free.saturating_sub(all_pending);
        let (headroom, pending) = (Headroom { free, ..*headroom }, self.pending());
        let above_level_3 = free.saturating_sub(headroom.level_3.saturating_add(1));
        let (left, allowance) = (headroom.above_emergency(), headroom.allowance());
        let fair_share = left.saturating_sub(self.taken() + pending + 1) / 2;
        let unused_allowance = allowance.saturating_sub(self.since_level_3 + pending);
        (above_level_3.max(fair_share)).max(unused_allowance.min(free))
    }

    pub(crate) fn grant(&mut self, now: Duration, amount: u64) {
        self.grants.push((now + GRANT_LIFETIME, amount));
    }

    /// What the tenant has been granted or has written, and no reading of the volume shows yet.
    pub(crate) fn pending(&self) -> u64 {
        self.unconfirmed + self.grants.iter().map(|(_, amount)| amount).sum::<u64>()
    }

    fn use_up_grants(&mut self, now: Duration, mut added: u64) {
        self.grants.retain_mut(|(expires_at, amount)| {
            let used = added.min(*amount);
            (added, *amount) = (added - used, *amount - used);
            *amount > 0 && now < *expires_at
        });
    }
}
