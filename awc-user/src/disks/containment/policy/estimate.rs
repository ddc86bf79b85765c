//! How much a tenant's uppers hold: the last scan, and what the probes have counted since.
//!
//! The probes do not know where on the volume a write went, so only a scan can put a tenant over
//! its limit. The live figure says when to pause it for one.

use std::time::Duration;

use super::Flow;

/// What has happened since a scan began.
#[derive(Clone, Copy, Debug, Default)]
struct Since {
    added: u64,
    /// Never below zero: what was deleted may have been outside the uppers.
    grown: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::disks::containment) struct Estimate {
    scanned: u64,
    since_scan: Since,
    since_next_scan: Since,
}

impl Estimate {
    /// `grown` is the part of the flow that the volume's free space bears out.
    pub(in crate::disks::containment) fn advance(&mut self, flow: Flow, grown: u64) {
        let shrunk = flow.released.saturating_sub(flow.added);
        for since in [&mut self.since_scan, &mut self.since_next_scan] {
            since.added += flow.added;
            since.grown = (since.grown + grown).saturating_sub(shrunk);
        }
    }

    /// A scan may miss what is written from here on, so that is counted on top of it.
    pub(in crate::disks::containment) fn begin_scan(&mut self) {
        self.since_next_scan = Since::default();
    }

    pub(in crate::disks::containment) fn end_scan(&mut self, found: u64) {
        (self.scanned, self.since_scan) = (found, self.since_next_scan);
    }

    pub(in crate::disks::containment) fn scanned(&self) -> u64 {
        self.scanned
    }

    pub(in crate::disks::containment) fn used(&self) -> u64 {
        self.scanned + self.since_scan.grown
    }

    /// What it would hold were every write growth. A deletion and a write that fall on either side
    /// of one reading can leave [`Self::used`] too low, and never this.
    pub(in crate::disks::containment) fn at_most(&self) -> u64 {
        self.scanned + self.since_scan.added
    }

    /// Whether it could have used half of the room that it had, were every write growth.
    pub(in crate::disks::containment) fn is_stale(&self, limit: u64) -> bool {
        self.since_scan.added > limit.saturating_sub(self.scanned) / 2
    }
}

/// Why a scan is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::disks::containment) enum Urge {
    /// There has been none, or the tenant is paused until there is.
    Now,
    /// A refusal is waiting for it.
    Asked,
    Stale,
    /// The tenant is frozen, and its files may have been deleted.
    Frozen,
    /// Something on the volume has changed. This finds writers that are in none of its cgroups.
    Routine(Duration),
}

/// Spaces scans by what they cost, so that routine ones take a fiftieth of a core at most.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::disks::containment) struct Pace {
    pub ended_at: Duration,
    pub took: Duration,
}

impl Pace {
    pub(in crate::disks::containment) fn is_due(&self, urge: Urge, now: Duration) -> bool {
        let (least, times) = match urge {
            Urge::Now => return true,
            Urge::Asked => (Duration::ZERO, 2),
            Urge::Stale => (Duration::from_millis(50), 50),
            Urge::Frozen => (Duration::from_millis(250), 10),
            Urge::Routine(interval) => (interval, 50),
        };
        now >= self.ended_at + least.max(self.took * times)
    }
}
