//! The states of a workspace in this daemon, and the transitions between them. There is no I/O
//! here. A state owns the mount quota and the lower, so leaving the state is what releases them.

use self::Lifecycle::{Deleted, Detached, Mounted, Recovering, Unmounted, Unverified};
use super::record::MountIntent;

/// Why the workspace is not mounted as it was asked to be.
type Problem = Option<String>;

/// `Q` is a claim on the quota of mounts, and `L` keeps the lower served.
#[derive(Debug, PartialEq)]
pub(super) enum Lifecycle<Q, L> {
    /// No overlay has the upper. A new workspace starts here, and only this state is ever deleted.
    Unmounted,
    /// Not meant to be mounted, but an earlier daemon or a failed mount may have left an overlay.
    Unverified(Problem),
    Mounted(MountIntent, Q, L, Problem),
    /// Meant to be mounted, but the mount was lost. A lower that an earlier daemon's overlay had is
    /// kept, because that overlay may still be in use in another mount namespace.
    Recovering(MountIntent, Q, Option<L>, Problem),
    /// The unmount is recorded, but the overlay has not been seen to end.
    Detached(Q, Option<L>, Problem),
    Deleted,
}

/// The state that `awc ls` shows. `docs/workspaces.md` explains each one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Mounted,
    Unmounted,
    Recovering,
    Detached,
    Deleting,
    Damaged,
}

impl<Q, L> Lifecycle<Q, L> {
    /// The state of a workspace that a starting daemon finds on disk.
    pub(super) fn found(intent: Option<MountIntent>, claim: impl FnOnce() -> Q) -> Self {
        match intent {
            Some(intent) => Recovering(intent, claim(), None, None),
            None => Unverified(None),
        }
    }

    /// The previous daemon was serving `lower`. `is_listed` says if the mount table has the overlay.
    pub(super) fn inherited(self, lower: L, is_listed: bool, claim: impl FnOnce() -> Q) -> Self {
        match self {
            Recovering(intent, quota, ..) if is_listed => Mounted(intent, quota, lower, None),
            Recovering(intent, quota, ..) => Recovering(intent, quota, Some(lower), None),
            Unverified(_) => Detached(claim(), Some(lower), None),
            other => other,
        }
    }

    /// The kernel is about to be asked for an overlay, which may exist even if the mount fails.
    pub(super) fn mount_attempted(self) -> Self {
        match self {
            Unmounted => Unverified(None),
            other => other,
        }
    }

    pub(super) fn mounted(self, intent: MountIntent, quota: Q, lower: L) -> Self {
        match self {
            Unverified(_) => Mounted(intent, quota, lower, None),
            other => other,
        }
    }

    pub(super) fn recovered(self, lower: L, problem: Problem) -> Self {
        match self {
            Recovering(intent, quota, ..) => Mounted(intent, quota, lower, problem),
            other => other,
        }
    }

    /// The intent has been removed from the disk. Whoever still uses the overlay needs its lower.
    pub(super) fn unmount_recorded(self) -> Self {
        match self {
            Mounted(_, quota, lower, problem) => Detached(quota, Some(lower), problem),
            Recovering(_, quota, lower, problem) => Detached(quota, lower, problem),
            other => other,
        }
    }

    /// The kernel has shown that no overlay has the upper.
    pub(super) fn overlay_ended(self) -> Self {
        match self {
            Unverified(_) | Detached(..) => Unmounted,
            other => other,
        }
    }

    pub(super) fn deleted(self) -> Self {
        match self {
            Unmounted => Deleted,
            other => other,
        }
    }

    /// A recovery or an unmount has failed for this reason.
    pub(super) fn failed(mut self, reason: String) -> Self {
        if let Unverified(problem) | Recovering(.., problem) | Detached(.., problem) = &mut self {
            *problem = Some(reason);
        }
        self
    }

    pub(super) fn intent(&self) -> Option<&MountIntent> {
        match self {
            Mounted(intent, ..) | Recovering(intent, ..) => Some(intent),
            _ => None,
        }
    }

    pub(super) fn problem(&self) -> Option<&String> {
        match self {
            Unverified(why) | Mounted(.., why) | Recovering(.., why) | Detached(.., why) => {
                why.as_ref()
            }
            Unmounted | Deleted => None,
        }
    }

    pub(super) fn counts_as_mount(&self) -> bool {
        matches!(self, Mounted(..) | Recovering(..) | Detached(..))
    }

    /// `is_listed` says whether the daemon's mount table has the overlay.
    pub(super) fn condition(&self, is_listed: bool) -> Condition {
        match self {
            Unmounted | Deleted | Unverified(None) | Detached(_, None, None) => {
                Condition::Unmounted
            }
            Recovering(..) => Condition::Recovering,
            _ if is_listed => Condition::Mounted,
            _ => Condition::Detached,
        }
    }
}
