//! Tells from a tenant's misses which way it is reading. It does no I/O.
//!
//! An upload lays its blocks in the order of its files, so a walk, a scan of one large file and a pass
//! over the metadata all look alike here: misses that lie close together in the upload's packs.

use std::{collections::VecDeque, ops::Range};

use super::SEGMENT_BYTES;

/// One reader has three at once: nodes, extents and content.
const RUNS: usize = 16;
/// Room for a pack's unused end, for blocks that were cached already, and for reads out of order.
const GAP_BYTES: u64 = 2 * SEGMENT_BYTES;

/// `K` names an upload. Positions count bytes as if its packs were full and lay end to end.
pub(super) struct Runs<K>(VecDeque<Run<K>>);

struct Run<K> {
    upload: K,
    end: u64,
    /// What its misses have taken, which is what it has earned the right to waste.
    bytes: u64,
}

impl<K> Default for Runs<K> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<K: PartialEq> Runs<K> {
    /// Notes a miss, and gives the numbers of at most `most` segments that are worth having.
    pub(super) fn miss(&mut self, upload: K, frame: &Range<u64>, most: u64) -> Range<u64> {
        let is_near =
            |run: &Run<K>| run.upload == upload && run.end.abs_diff(frame.start) <= GAP_BYTES;
        let earlier = (self.0.iter().position(is_near)).and_then(|at| self.0.remove(at));
        let length = frame.end - frame.start;
        let bytes = earlier.as_ref().map_or(0, |run| run.bytes) + length;
        let count = earlier.map_or(0, |_| (2 * bytes).div_ceil(SEGMENT_BYTES) + 1);
        self.0.truncate(RUNS - 1);
        self.0.push_front(Run {
            upload,
            end: frame.end,
            bytes,
        });
        let first = frame.end / SEGMENT_BYTES;
        first..first + count.min(most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAME: u64 = SEGMENT_BYTES / 2;

    fn frame(number: u64) -> Range<u64> {
        number * FRAME..(number + 1) * FRAME
    }

    #[test]
    fn the_window_opens_at_the_second_miss_and_grows_with_what_was_read() {
        let mut runs = Runs::default();
        let windows = [0, 1, 2, 3, 4].map(|number| runs.miss("a", &frame(number), 5));
        assert_eq!(windows, [0..0, 1..4, 1..5, 2..7, 2..7]);
    }

    #[test]
    fn scattered_misses_and_other_uploads_open_none() {
        let mut runs = Runs::default();
        for (upload, number) in [("a", 0), ("a", 40), ("b", 1), ("a", 20), ("c", 21)] {
            assert!(runs.miss(upload, &frame(number), 8).is_empty());
        }
        assert!(!runs.miss("a", &frame(41), 8).is_empty());
    }
}
