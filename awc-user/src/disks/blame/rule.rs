//! The rule that names a culprit, as pure functions of a volume's reading and of its latest growth.

use std::{cmp::Reverse, sync::Arc};

use awc_sys::space::Space;
use serde::{Deserialize, Serialize};

use crate::disks::{
    containment::Resource,
    observe::{GrowthSum, is_catch_all},
    pressure::{Cause, Level, Policy, Thresholds, recovery_threshold},
};

/// A tenant with a smaller share is never named.
pub(crate) const MIN_SHARE: f64 = 0.1;
/// Growth explains a shortage only if it is at least what is missing divided by this.
const MISSING_TO_GROWTH: u64 = 5;

/// What a volume is short of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shortage {
    pub resource: Resource,
    /// How far the free amount is below the threshold at which the shortage begins.
    pub missing: u64,
    /// For inodes, the inode floor stands for the reserve.
    pub reserve: u64,
}

/// The rule's answer, without any tenant's name. The history stores it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub level: Level,
    pub resource: Resource,
    pub missing: u64,
    /// The growth of all tenants that grew, added up.
    pub seen: u64,
    pub finding: Finding,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Finding {
    /// The largest grower added `grown` within the last `seconds`.
    Culprit {
        share: f64,
        grown: u64,
        seconds: f64,
    },
    /// The growth that was seen is too small to account for the shortage.
    Unexplained,
    /// The growth accounts for the shortage, but no tenant has [`MIN_SHARE`].
    Shared,
    /// The largest grower is `_other` or `_system`.
    Unattributed,
    /// No probe measures growth on this volume.
    Unmeasured,
}

impl Shortage {
    /// Returns `None` if free bytes and free inodes are both clear of their thresholds.
    pub(crate) fn of(
        space: &Space,
        thresholds: &Thresholds,
        policy: &Policy,
        cause: Option<Cause>,
    ) -> Option<Self> {
        let short = |resource, free: u64, total: u64, threshold: u64, reserve| {
            (free <= recovery_threshold(threshold)).then_some(Self {
                resource,
                // A threshold can be set above the volume's size, but only what is used was taken.
                missing: threshold.min(total).saturating_sub(free),
                reserve,
            })
        };
        let (free, total, reserve) = (space.free_bytes, space.total_bytes, thresholds.reserve);
        let bytes = short(Resource::Bytes, free, total, thresholds.bytes[0], reserve);
        let inodes = space.inodes.and_then(|inodes| {
            let floor = policy.inode_floor(inodes.total);
            short(Resource::Inodes, inodes.free, inodes.total, floor, floor)
        });
        match cause {
            Some(Cause::FreeBytes(..)) => bytes.or(inodes),
            _ => inodes.or(bytes),
        }
    }

    /// How much of the latest growth to look at. It is more than is missing, so that the tenant that
    /// took the last step over the threshold is not named for that step alone.
    pub(super) fn growth_to_examine(&self) -> u64 {
        let amount = self.missing.saturating_add(self.reserve / 2);
        amount.max(2 * self.least_growth())
    }

    /// Less growth than this accounts for no shortage, however little is missing.
    fn least_growth(&self) -> u64 {
        let third = self.reserve / 3;
        match self.resource {
            Resource::Bytes => third.clamp(1 << 20, 256 << 20),
            Resource::Inodes => third.clamp(1, 10_000),
        }
    }

    /// Returns the verdict, and the tenant that grew most with its growth. `growth` is the latest
    /// [`Self::growth_to_examine`], or `None` if growth is not measured.
    pub(super) fn judge(
        &self,
        level: Level,
        growth: Option<&GrowthSum>,
    ) -> (Verdict, Option<(Arc<str>, u64)>) {
        let tenants = growth.iter().flat_map(|growth| &growth.tenants);
        let growers = tenants.filter_map(|(tenant, net)| {
            let grown = u64::try_from(net[self.resource]).ok()?;
            (grown > 0).then_some((tenant, grown))
        });
        let seen: u64 = growers.clone().map(|(_, grown)| grown).sum();
        let largest = growers.min_by_key(|&(tenant, grown)| (Reverse(grown), tenant));
        let needed = self.least_growth().max(self.missing / MISSING_TO_GROWTH);
        let finding = match (growth, largest.filter(|_| seen >= needed)) {
            (None, _) => Finding::Unmeasured,
            (_, None) => Finding::Unexplained,
            (_, Some((tenant, _))) if is_catch_all(tenant) => Finding::Unattributed,
            (Some(growth), Some((_, grown))) => {
                match grown as f64 / seen.max(self.missing) as f64 {
                    ..MIN_SHARE => Finding::Shared,
                    share => Finding::Culprit {
                        share,
                        grown,
                        seconds: growth.period.as_secs_f64(),
                    },
                }
            }
        };
        let verdict = Verdict {
            level,
            resource: self.resource,
            missing: self.missing,
            seen,
            finding,
        };
        let largest = largest.filter(|(tenant, _)| !is_catch_all(tenant));
        (verdict, largest.map(|(name, grown)| (name.clone(), grown)))
    }
}

impl Verdict {
    pub(crate) fn resource_label(&self) -> &'static str {
        match self.resource {
            Resource::Bytes => "bytes",
            Resource::Inodes => "inodes",
        }
    }

    /// The culprit's share, if there is a culprit.
    pub(crate) fn share(&self) -> Option<f64> {
        match self.finding {
            Finding::Culprit { share, .. } => Some(share),
            _ => None,
        }
    }

    /// Whether the volume is at least as badly off as at `earlier`, to within a twentieth of what is missing.
    pub(crate) fn is_as_bad_as(&self, earlier: &Self) -> bool {
        let misses_as_much = self.missing >= earlier.missing - earlier.missing / 20;
        self.level > earlier.level
            || self.level == earlier.level && (self.resource != earlier.resource || misses_as_much)
    }
}
