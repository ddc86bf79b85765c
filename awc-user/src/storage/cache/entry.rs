//! What is known of one object. It counts as reused only when some byte of it is read a second time,
//! so a pass is one hit however slow it is, in whatever order, and however many files it covers.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Instant, UNIX_EPOCH};

/// Microseconds since 1970.
pub(super) type Stamp = u64;

pub(super) const SECOND: Stamp = 1_000_000;
/// For this long after a read, an object is taken to be in use.
pub(super) const IN_USE: Stamp = 600 * SECOND;

/// The wall clock as it was at the start, plus the time since: it never steps back.
pub(super) fn now() -> Stamp {
    static START: LazyLock<(std::time::Duration, Instant)> =
        LazyLock::new(|| (UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
    (START.0 + START.1.elapsed())
        .as_micros()
        .try_into()
        .unwrap_or(Stamp::MAX)
}

/// In order of eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Segment {
    OneHit,
    Hot,
    Metadata,
    Pinned,
}

impl Segment {
    pub(crate) const ALL: [Self; 4] = [Self::OneHit, Self::Hot, Self::Metadata, Self::Pinned];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::OneHit => "one_hit",
            Self::Hot => "hot",
            Self::Metadata => "metadata",
            Self::Pinned => "pinned",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Installing,
    Present,
    Corrupt,
    Evicted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub state: State,
    /// Its segment when it is not pinned.
    pub earned: Segment,
    pub pinned: bool,
    /// Allocated bytes; while installing, the most that it can take.
    pub bytes: u32,
    pub used: Stamp,
    pub pass: Pass,
    /// Whether its row is out of date.
    pub dirty: bool,
}

impl Entry {
    pub(super) fn new(state: State, used: Stamp) -> Self {
        Self {
            state,
            earned: Segment::OneHit,
            pinned: false,
            bytes: 0,
            used,
            pass: Pass::default(),
            dirty: true,
        }
    }

    pub(super) fn segment(&self) -> Segment {
        if self.pinned {
            Segment::Pinned
        } else {
            self.earned
        }
    }

    pub(super) fn is_evictable(&self) -> bool {
        self.state == State::Present && !self.pinned
    }

    pub(super) fn read(&mut self, range: &Range<u32>, now: Stamp) {
        self.used = now;
        if self.pass.repeats(range) {
            self.earned = self.earned.max(Segment::Hot);
        }
    }
}

/// Two offsets that were read: the first, which catches a second pass, and one that moves at each
/// power of two, as in Brent's cycle detection, which catches a loop over some other part.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Pass {
    first: u32,
    mark: u32,
    reads: u16,
}

impl Pass {
    pub(super) fn has_begun(&self) -> bool {
        self.reads > 0
    }

    fn repeats(&mut self, range: &Range<u32>) -> bool {
        if range.is_empty() {
            return false;
        }
        let repeats =
            self.has_begun() && (range.contains(&self.first) || range.contains(&self.mark));
        if !self.has_begun() {
            self.first = range.start;
        }
        self.reads = self.reads.checked_add(1).unwrap_or(1);
        if self.reads.is_power_of_two() {
            self.mark = range.start;
        }
        repeats
    }
}
