//! How far a volume is from the thresholds between which tenants are frozen.

use awc_sys::space::Space;

use super::Resource;
use crate::disks::pressure::Thresholds;

const MODEST_WRITE: u64 = 16 << 20;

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

    pub(super) fn above_emergency(&self) -> u64 {
        self.free.saturating_sub(self.emergency)
    }

    /// Whether one write of `bytes` may go ahead while `pending` more is on its way. It must leave
    /// the volume above emergency, unless it is modest or the volume is past emergency already.
    pub(crate) fn has_room_for_write(&self, bytes: u64, pending: u64) -> bool {
        let is_harmless = bytes <= MODEST_WRITE || self.above_emergency() == 0;
        let needed = bytes.saturating_add(pending);
        needed.saturating_add(self.allowance()) < self.above_emergency()
            || (is_harmless && needed <= self.free / 8)
    }

    pub(super) fn has_recovered(&self) -> bool {
        self.free > self.level_3.saturating_add(self.level_3 / 20)
    }

    /// How much any tenant may grow after level 3 has begun, whatever it did before.
    pub(super) fn allowance(&self) -> u64 {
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
