//! One tenant under containment: the reasons to hold it, and when each begins and ends. Nothing
//! here acts. It leaves `holds`, `is_paused` and `notices` for the warden to carry out.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    time::Duration,
};

use super::{
    Both, Hold, Reason, Resource, Settings,
    announce::{Action, Notice},
    policy::{Flow, Share},
    projects::Quota,
    uppers::{Terms, Uppers},
    volume::Volume,
};
use awc_sys::block::DeviceNumber;

#[derive(Default)]
pub(super) struct Ward {
    pub holds: Vec<Hold>,
    /// Frozen until a scan has shown whether it is over its limit.
    pub is_paused: bool,
    pub notices: Vec<Notice>,
    /// Whether its cgroups may no longer be as the above want them.
    pub is_unsettled: bool,
    pub uppers: Uppers,
    pub stakes: HashMap<DeviceNumber, Stake>,
    /// The directories of the cgroups that the daemon made for it.
    pub commands: Vec<PathBuf>,
    /// The ids of the cgroups that are held.
    pub frozen: BTreeSet<u64>,
    pub has_failed: bool,
    /// What the kernel was last told.
    pub quota: Option<Quota>,
    pub refused_at: Option<Duration>,
}

/// Its part in one volume.
#[derive(Default)]
pub(super) struct Stake {
    /// Since the volume's last reading.
    pub flow: Both<Flow>,
    pub shares: Both<Share>,
    roomy_since: Both<Option<Duration>>,
}

impl Ward {
    pub(super) fn in_force(&self, settings: &Settings) -> impl Iterator<Item = &Hold> {
        (self.holds.iter()).filter(|hold| !hold.reason.is_dry(settings.dry_run))
    }

    pub(super) fn restore(&mut self, holds: &[Hold]) {
        for hold in holds {
            match hold.reason {
                Reason::Volume { device, .. } => {
                    self.stakes.entry(DeviceNumber(device)).or_default();
                }
                // So that a first scan that fails does not thaw it.
                Reason::Upper { resource, used, .. } => {
                    self.uppers.estimate[resource].end_scan(used)
                }
                Reason::Operator => {}
            }
            if !self
                .holds
                .iter()
                .any(|known| known.reason.is_like(&hold.reason))
            {
                self.holds.push(hold.clone());
            }
        }
    }

    pub(super) fn hold(&mut self, reason: Reason, dry_run: bool) {
        if !self.holds.iter().any(|hold| hold.reason.is_like(&reason)) {
            let dry_run = reason.is_dry(dry_run);
            self.notify(
                Action::Freeze,
                reason.volume(),
                reason.explain(dry_run),
                dry_run,
            );
            self.holds.push(reason.into());
            self.is_unsettled = true;
        }
    }

    /// It is told when the last goes.
    pub(super) fn lift(&mut self, why: &str, dry_run: bool, is_lifted: impl Fn(&Reason) -> bool) {
        let lifted = self.holds.extract_if(.., |hold| is_lifted(&hold.reason));
        let Some(Hold { reason, .. }) = lifted.last() else {
            return;
        };
        self.is_unsettled = true;
        if self.holds.is_empty() {
            let dry_run = reason.is_dry(dry_run);
            let done = if dry_run { "would be thawed" } else { "thawed" };
            self.notify(
                Action::Thaw,
                reason.volume(),
                format!("{done}: {why}"),
                dry_run,
            );
        }
    }

    /// It starts afresh, and is frozen again only if it grows again.
    pub(super) fn thaw_by_hand(&mut self, dry_run: bool) {
        for hold in &self.holds {
            if let Reason::Upper { resource, .. } = hold.reason {
                self.uppers.excuse(resource);
            }
        }
        self.stakes.clear();
        self.lift("the operator asked for it", dry_run, |_| true);
    }

    pub(super) fn notify(
        &mut self,
        action: Action,
        volume: Option<&str>,
        message: String,
        dry_run: bool,
    ) {
        let volume = volume.map(Into::into);
        self.notices.push(Notice {
            action,
            volume,
            message,
            dry_run,
        });
    }

    /// Takes in a reading of one volume. Only a tenant that has just grown is ever blamed for it.
    pub(super) fn weigh(
        &mut self,
        volume: &Volume,
        can_freeze: bool,
        dry_run: bool,
        relax_after: Duration,
    ) {
        let (device, steps) = (volume.now.device, volume.steps());
        for resource in Resource::ALL {
            let (Some(stake), Some(step)) = (self.stakes.get_mut(&device), steps[resource]) else {
                continue;
            };
            let (flow, share) = (
                std::mem::take(&mut stake.flow[resource]),
                &mut stake.shares[resource],
            );
            let grown = share.advance(&step, flow);
            if volume.now.holds_state {
                self.uppers.estimate[resource].advance(flow, grown);
            }
            let reason = volume.shortage(&step.zone, share.weight());
            let is_to_blame = grown > 0 && can_freeze && share.is_to_blame(&step.zone);
            let held_for = self.holds.iter().find_map(|hold| match hold.reason {
                Reason::Volume { taken, .. } if hold.reason.is_like(&reason) => Some(taken),
                _ => None,
            });
            let is_roomy = held_for.is_some_and(|taken| step.zone.has_room_for(taken));
            let since = &mut stake.roomy_since[resource];
            *since = is_roomy.then(|| since.unwrap_or(step.now));
            if since.is_some_and(|since| step.now >= since + relax_after) {
                self.lift("space has returned", dry_run, |held| held.is_like(&reason));
            } else if is_to_blame {
                self.hold(reason, dry_run);
            }
            // Something of it is running, perhaps in a cgroup that is new or that was thawed.
            self.is_unsettled |= flow.added > 0 && !self.holds.is_empty();
        }
    }

    /// Holds it to its limits.
    pub(super) fn judge(&mut self, terms: Terms<'_>) {
        for resource in Resource::ALL {
            let is_this = |reason: &Reason| matches!(reason, Reason::Upper { resource: held, .. } if *held == resource);
            let limit = terms.limits[resource].as_ref().map(|bound| bound.most);
            match self.uppers.excess(resource, terms) {
                // An earlier daemon's hold stands until this one has looked.
                _ if limit.is_some() && self.uppers.scanned_at.is_none() => {}
                None => self.lift("it is within its limits", terms.dry_run, is_this),
                // The pause below brings a scan that can be trusted.
                Some(_) if self.uppers.may_be_overstated && self.can_pause(terms) => {}
                Some(reason) => {
                    // It is told again if the limit has moved, but not far enough.
                    self.holds.retain(|hold| match hold.reason {
                        Reason::Upper { limit: told, .. } if is_this(&hold.reason) => {
                            Some(told) == limit
                        }
                        _ => true,
                    });
                    self.hold(reason, terms.dry_run);
                }
            }
        }
        let is_paused = self.can_pause(terms) && self.uppers.seems_over(terms);
        if is_paused && !self.is_paused {
            self.notify(
                Action::Pause,
                None,
                "paused for a scan of its workspaces".into(),
                false,
            );
        }
        self.is_unsettled |= is_paused != self.is_paused;
        self.is_paused = is_paused;
    }

    fn can_pause(&self, terms: Terms<'_>) -> bool {
        self.holds.is_empty() && !terms.dry_run
    }

    pub(super) fn is_over_limit(&self) -> bool {
        (self.holds.iter()).any(|hold| matches!(hold.reason, Reason::Upper { .. }))
    }

    pub(super) fn is_idle(&self) -> bool {
        let has_nothing = self.commands.is_empty() && self.uppers.count == 0;
        has_nothing && self.holds.is_empty() && self.frozen.is_empty() && !self.uppers.is_scanning()
    }
}
