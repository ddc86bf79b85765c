//! Which objects to evict: a pure function from the index to a list.

use std::collections::BinaryHeap;

use super::Segment;
use super::entry::{Entry, Stamp};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Goal {
    pub bytes: u64,
    /// Taken as well, to put off the next walk of the index, but never from a dearer segment.
    pub extra_bytes: u64,
    /// Hot and metadata objects used at or after this are left.
    pub spare_since: Option<Stamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Victim<K> {
    pub segment: Segment,
    pub used: Stamp,
    pub key: K,
    pub bytes: u64,
}

/// The shortest list that meets the goal, first victim first, or all that may go if none does.
/// It takes memory for that list alone.
pub(super) fn select<K: Ord>(
    index: impl IntoIterator<Item = (K, Entry)>,
    goal: Goal,
) -> Vec<Victim<K>> {
    if goal.bytes == 0 {
        return Vec::new();
    }
    let most = goal.bytes.saturating_add(goal.extra_bytes);
    let (mut cheapest, mut total) = (BinaryHeap::new(), 0);
    for (key, entry) in index {
        let in_use = goal.spare_since.is_some_and(|since| entry.used >= since);
        if !entry.is_evictable() || (in_use && entry.earned != Segment::OneHit) {
            continue;
        }
        let victim = Victim {
            segment: entry.earned,
            used: entry.used,
            key,
            bytes: entry.bytes.into(),
        };
        if total >= most && cheapest.peek().is_some_and(|dearest| victim > *dearest) {
            continue;
        }
        total += victim.bytes;
        cheapest.push(victim);
        while let Some(bytes) = cheapest.peek().map(|dearest| dearest.bytes)
            && total - bytes >= most
        {
            total -= bytes;
            cheapest.pop();
        }
    }
    let mut victims = cheapest.into_sorted_vec();
    let (mut taken, mut needed) = (0, Segment::OneHit);
    victims.retain(|victim| {
        if taken < goal.bytes {
            needed = victim.segment;
        }
        taken += victim.bytes;
        victim.segment <= needed
    });
    victims
}
