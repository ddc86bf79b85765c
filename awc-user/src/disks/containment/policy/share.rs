//! Who is taking a volume towards emergency.
//!
//! From level 3 down, a tenant is stopped once it has taken as much as is left above emergency.
//! What it has taken is its growth since level 3 began, or over the last ten seconds if that is
//! more. So a fast writer stops at level 3 and a slow one half way, at level 4, and each leaves
//! at least as much again for the others.

use std::time::Duration;

use super::{Both, Flow, Resource};
use crate::disks::pressure::Thresholds;
use awc_sys::space::Space;

/// Growth that is this old counts half as recent.
const HALF_LIFE: Duration = Duration::from_secs(7);
/// What was granted to an `fallocate` is kept for it this long, unless it is seen to be taken.
pub(crate) const PROMISED_FOR: Duration = Duration::from_secs(1);

/// Where a volume stands, in one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disks::containment) struct Zone {
    pub resource: Resource,
    pub free: u64,
    pub start: u64,
    pub emergency: u64,
}

impl Zone {
    /// Inodes get the same part of their total as bytes do, and an eighth at most.
    pub(in crate::disks::containment) fn of(
        space: &Space,
        thresholds: &Thresholds,
    ) -> Both<Option<Self>> {
        let [_, _, start, _, emergency] = thresholds.bytes;
        let scale = space.total_bytes.max(start.saturating_mul(8)).max(1);
        let inodes = space.inodes.map(|inodes| {
            let scaled = |bytes| u128::from(inodes.total) * u128::from(bytes) / u128::from(scale);
            let [start, emergency] =
                [start, emergency].map(|at| scaled(at).try_into().unwrap_or(0));
            Self {
                resource: Resource::Inodes,
                free: inodes.free,
                start,
                emergency,
            }
        });
        let bytes = Self {
            resource: Resource::Bytes,
            free: space.free_bytes,
            start,
            emergency,
        };
        Both {
            bytes: Some(bytes),
            inodes,
        }
    }

    fn left(&self) -> u64 {
        self.free.saturating_sub(self.emergency)
    }

    fn is_clear(&self) -> bool {
        self.free > self.start.saturating_add(self.start / 20)
    }

    /// What any tenant may take here, whatever it did before.
    fn grace(&self) -> u64 {
        let usual = self.start.saturating_sub(self.emergency) / 64;
        match self.left() {
            0 => usual.min(self.resource.trifle()),
            _ => usual,
        }
    }

    /// Whether a tenant that was stopped for having taken this much could now do so twice more.
    pub(in crate::disks::containment) fn has_room_for(&self, taken: u64) -> bool {
        self.is_clear() || self.left() / 2 > taken.saturating_add(self.grace())
    }

    /// How much may be taken before the volume must be read again.
    pub(in crate::disks::containment) fn budget(&self) -> u64 {
        let distance = self.free.saturating_sub(self.start) / 2;
        (self.resource).cost(distance.max(self.grace()).max(self.resource.trifle() / 4))
    }
}

/// From one reading of a volume to the next.
#[derive(Clone, Copy, Debug)]
pub(in crate::disks::containment) struct Step {
    pub now: Duration,
    pub elapsed: Duration,
    pub free_before: u64,
    pub zone: Zone,
    /// The filesystem takes space ahead of a growing file, as XFS does.
    pub preallocates: bool,
    /// The probes count what a tenant deletes.
    pub sees_releases: bool,
}

/// One tenant's part in the filling of one volume.
#[derive(Debug, Default)]
pub(in crate::disks::containment) struct Share {
    recent: f64,
    taken: u64,
    /// The probes are read after the volume, so the next reading may be the first to show this.
    unmatched: u64,
    /// Lost by the volume ahead of this tenant's writes.
    ahead: u64,
    /// Taken off `taken` for space that somebody freed, until somebody else takes that space.
    lent: u64,
    promises: Vec<(Duration, u64)>,
}

impl Share {
    /// Returns how much the tenant grew. The probes can only overstate that, as when a file with
    /// holes is rewritten, so it counts no further than the volume lost space.
    pub(in crate::disks::containment) fn advance(&mut self, step: &Step, flow: Flow) -> u64 {
        self.redeem(step.now, flow.added);
        let added = flow.added.saturating_sub(flow.released);
        let lost = step.free_before.saturating_sub(step.zone.free) + self.ahead;
        let pending = added + self.unmatched;
        let grown = pending.min(lost);
        self.unmatched = added.min(pending - grown);

        // No probe sees all who free space, so it goes to the credit of those who are at work. That
        // is only a loan, or a neighbour's temporary files would clear a hog again and again.
        let freed = step.zone.free.saturating_sub(step.free_before);
        let released = flow.released.saturating_sub(flow.added);
        let shrunk = released.max(if pending > 0 { freed } else { 0 });
        let repaid = match step.sees_releases {
            true => released.saturating_sub(self.taken),
            // What was freed may have been its own, which it is now writing again.
            false => grown,
        };
        self.lent = self.lent.saturating_sub(repaid);
        let recalled = self
            .lent
            .min(step.free_before.saturating_sub(step.zone.free + grown));
        self.taken += recalled;
        self.lent = self.lent - recalled + shrunk.min(self.taken).saturating_sub(released);
        let kept = 0.5f64.powf(step.elapsed.div_duration_f64(HALF_LIFE));
        self.recent = (self.recent * kept + grown as f64 - shrunk as f64).max(0.0);
        self.taken = match step.zone {
            zone if zone.is_clear() => {
                self.lent = 0;
                0
            }
            zone if zone.free > zone.start => self.taken.saturating_sub(shrunk),
            _ => (self.taken + grown).saturating_sub(shrunk),
        };
        if step.preallocates {
            self.ahead = (lost - grown).saturating_sub(freed).min(self.weight());
        }
        grown
    }

    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "a sum of sizes"
    )]
    pub(in crate::disks::containment) fn weight(&self) -> u64 {
        self.taken.max(self.recent as u64)
    }

    pub(in crate::disks::containment) fn is_to_blame(&self, zone: &Zone) -> bool {
        zone.free <= zone.start && self.taken > zone.grace() && self.weight() >= zone.left()
    }

    /// The most that it could take at once without being to blame, once `promised` has gone to
    /// it and to others.
    pub(in crate::disks::containment) fn room(&self, zone: &Zone, promised: u64) -> u64 {
        let zone = Zone {
            free: zone.free.saturating_sub(promised),
            ..*zone
        };
        let outside = zone.free.saturating_sub(zone.start.saturating_add(1));
        let fair = zone
            .left()
            .saturating_sub(self.weight() + self.promised() + 1)
            / 2;
        let grace = zone.grace().saturating_sub(self.taken + self.promised());
        outside.max(fair).max(grace.min(zone.free))
    }

    pub(in crate::disks::containment) fn promise(&mut self, now: Duration, amount: u64) {
        self.promises.push((now + PROMISED_FOR, amount));
    }

    /// What it has been granted, or has taken, that no reading shows yet.
    pub(in crate::disks::containment) fn promised(&self) -> u64 {
        self.unmatched + self.promises.iter().map(|(_, amount)| amount).sum::<u64>()
    }

    fn redeem(&mut self, now: Duration, mut added: u64) {
        self.promises.retain_mut(|(until, amount)| {
            let redeemed = added.min(*amount);
            (added, *amount) = (added - redeemed, *amount - redeemed);
            *amount > 0 && now < *until
        });
    }
}
