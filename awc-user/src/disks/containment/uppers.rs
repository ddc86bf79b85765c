//! One tenant's uppers against its limits: what they hold, and when to scan them again.

use std::time::Duration;

use super::{
    Both, Bound, Limits, Reason, Resource,
    policy::{Estimate, Pace, Urge},
};

/// A project quota stops a tenant at its limit. Only one that gets this many trifles further has
/// found a way round it.
const PAST_A_QUOTA: u64 = 8;

/// What a tenant is held to.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub limits: &'a Limits,
    pub has_project_quotas: bool,
    pub dry_run: bool,
    pub scan_interval: Duration,
}

#[derive(Default)]
pub(super) struct Uppers {
    pub count: usize,
    pub estimate: Both<Estimate>,
    /// Whether the volume has changed since the last scan began.
    pub may_have_changed: bool,
    pub is_asked_about: bool,
    /// When the last scan that ended began.
    pub scanned_at: Option<Duration>,
    /// Whether the tenant ran during it, and so could move a file to where it was counted again.
    pub may_be_overstated: bool,
    pace: Pace,
    scan: Option<Scan>,
    /// What the operator's thaw lets it keep above its limit.
    excused: Both<u64>,
}

struct Scan {
    began_at: Duration,
    is_of_paused: bool,
    /// When it ended, and what it found unless it failed.
    outcome: Option<(Duration, Option<Both<u64>>)>,
}

impl Uppers {
    pub(super) fn used(&self) -> Option<Both<u64>> {
        (self.scanned_at).map(|_| Both::each(|resource| self.estimate[resource].used()))
    }

    pub(super) fn is_scanning(&self) -> bool {
        self.scan.is_some()
    }

    /// The figure past which it is frozen.
    fn allowed(&self, resource: Resource, terms: Terms<'_>) -> Option<u64> {
        let limit = terms.limits[resource].as_ref()?.most;
        let slack = u64::from(terms.has_project_quotas && !terms.dry_run)
            * PAST_A_QUOTA
            * resource.trifle();
        Some(limit.saturating_add(slack).max(self.excused[resource]))
    }

    /// By the last scan.
    pub(super) fn excess(&self, resource: Resource, terms: Terms<'_>) -> Option<Reason> {
        let (used, bound) = (
            self.estimate[resource].scanned(),
            terms.limits[resource].as_ref()?,
        );
        (used > self.allowed(resource, terms)?).then(|| over(resource, used, bound))
    }

    /// By the live figure.
    pub(super) fn seems_over(&self, terms: Terms<'_>) -> bool {
        let is_over = |resource| {
            self.allowed(resource, terms)
                .is_some_and(|most| self.estimate[resource].used() > most)
        };
        self.count > 0 && Resource::ALL.into_iter().any(is_over)
    }

    /// How much may be written before it could be over.
    pub(super) fn budget(&self, terms: Terms<'_>) -> Option<u64> {
        let budget = |resource: Resource| {
            let room = self
                .allowed(resource, terms)?
                .saturating_sub(self.estimate[resource].used());
            Some(resource.cost((room / 2).max(resource.trifle())))
        };
        Resource::ALL.into_iter().filter_map(budget).min()
    }

    pub(super) fn excuse(&mut self, resource: Resource) {
        self.excused[resource] = self.estimate[resource].used() + resource.trifle();
    }

    /// Returns whether a scan is to start now.
    pub(super) fn begin_scan(
        &mut self,
        terms: Terms<'_>,
        is_held: bool,
        is_paused: bool,
        now: Duration,
    ) -> bool {
        let is_limited = terms.limits.bytes.is_some() || terms.limits.inodes.is_some();
        if !is_limited {
            self.scanned_at = None;
            return false;
        }
        let is_stale = |resource| {
            self.allowed(resource, terms)
                .is_some_and(|most| self.estimate[resource].is_stale(most))
        };
        let urge = match () {
            () if self.scan.is_some() => return false,
            () if self.scanned_at.is_none() || is_paused => Urge::Now,
            () if self.is_asked_about => Urge::Asked,
            () if !self.may_have_changed || (self.count == 0 && !is_held) => return false,
            () if is_held => Urge::Frozen,
            () if Resource::ALL.into_iter().any(is_stale) => Urge::Stale,
            () => Urge::Routine(terms.scan_interval),
        };
        if !self.pace.is_due(urge, now) {
            return false;
        }
        self.scan = Some(Scan {
            began_at: now,
            is_of_paused: is_paused,
            outcome: None,
        });
        (self.may_have_changed, self.is_asked_about) = (false, false);
        Resource::ALL
            .into_iter()
            .for_each(|resource| self.estimate[resource].begin_scan());
        true
    }

    pub(super) fn note_scan(&mut self, found: Option<Both<u64>>, now: Duration) {
        if let Some(scan) = &mut self.scan {
            scan.outcome = Some((now, found));
        }
    }

    /// Call it when the estimate is up to date, so that no deletion is taken off twice.
    pub(super) fn end_scan(&mut self, terms: Terms<'_>) {
        let Some(Scan {
            began_at,
            is_of_paused,
            outcome: Some((ended_at, found)),
        }) = self.scan.take_if(|scan| scan.outcome.is_some())
        else {
            return;
        };
        self.pace = Pace {
            ended_at,
            took: ended_at - began_at,
        };
        (self.scanned_at, self.may_be_overstated) = (Some(began_at), !is_of_paused);
        // Or each failure would keep the temporary files of that moment for good.
        if found.is_none() && !is_of_paused {
            return;
        }
        for resource in Resource::ALL {
            let estimate = &mut self.estimate[resource];
            // Without a scan, the live figure is the best that there is.
            let found = found.map_or(estimate.used(), |found| found[resource]);
            // What went on growing was not frozen, and is no reason to pause the rest again.
            if is_of_paused {
                estimate.begin_scan();
            }
            estimate.end_scan(found);
            if terms.limits[resource]
                .as_ref()
                .is_none_or(|bound| found <= bound.most)
            {
                self.excused[resource] = 0;
            }
        }
    }
}

pub(super) fn over(resource: Resource, used: u64, bound: &Bound) -> Reason {
    Reason::Upper {
        resource,
        used,
        limit: bound.most,
        key: bound.key.clone(),
    }
}
