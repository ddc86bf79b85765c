//! Allows for what tenants have deleted and the filesystem has not yet reported as free.
//!
//! The probes see a deletion at once, but free space follows only after a journal commit. In between,
//! the volume looks as short as before while the culprit's growth is gone, so the rule would name
//! whoever grew before the culprit.

use std::{collections::VecDeque, time::Duration};

use awc_sys::space::Space;

use crate::disks::{containment::Resource, observe::Net};

/// btrfs is the slowest to report a deletion. It commits every 30 s.
const REPORTED_WITHIN: Duration = Duration::from_secs(40);

/// One volume's recent readings, each with its time and the net growth of all tenants then.
#[derive(Default)]
pub(super) struct Releases(VecDeque<(Duration, Space, Net)>);

impl Releases {
    /// Returns `space` as it will be once the filesystem has caught up with the tenants' deletions.
    pub(super) fn settle(&mut self, now: Duration, mut space: Space, net: Net) -> Space {
        self.0.retain(|&(at, ..)| at + REPORTED_WITHIN > now);
        let unreported = |resource| {
            let since = self.0.iter().map(|(_, earlier, earlier_net)| {
                let released = u64::try_from(earlier_net[resource] - net[resource]).unwrap_or(0);
                let reported = free(&space, resource).saturating_sub(free(earlier, resource));
                released.saturating_sub(reported)
            });
            since.max().unwrap_or(0)
        };
        let [bytes, inodes] = Resource::ALL.map(unreported);
        self.0.push_back((now, space, net));
        space.free_bytes = space.free_bytes.saturating_add(bytes);
        if let Some(counts) = &mut space.inodes {
            counts.free = counts.free.saturating_add(inodes);
        }
        space
    }
}

fn free(space: &Space, resource: Resource) -> u64 {
    match resource {
        Resource::Bytes => space.free_bytes,
        Resource::Inodes => space.inodes.map_or(0, |inodes| inodes.free),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deletion_counts_as_free_once_and_only_while_the_filesystem_may_still_report_it() {
        let mut releases = Releases::default();
        let mut settle = |second, free_bytes, bytes| {
            let space = Space {
                free_bytes,
                total_bytes: 1000,
                inodes: None,
            };
            let (now, net) = (Duration::from_secs(second), Net { bytes, inodes: 0 });
            releases.settle(now, space, net).free_bytes
        };
        assert_eq!(settle(1, 100, 500), 100);
        assert_eq!(settle(2, 80, 520), 80);
        assert_eq!(settle(3, 80, 120), 480);
        assert_eq!(settle(4, 280, 120), 480);
        assert_eq!(settle(50, 280, 120), 280);
        assert_eq!(settle(51, 200, 120), 200, "unseen growth is no deletion");
    }
}
