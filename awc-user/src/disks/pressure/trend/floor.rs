//! The floor of a volume's use: for each past moment, the least that has been used since. A file
//! that was written and then deleted leaves no mark on the floor, so the floor only rises.

/// How far back the floor goes, in seconds.
pub(super) const HISTORY: f64 = 7.0 * 24.0 * 3600.0;
/// Corners are merged while the gap that this leaves is under this share of their age. The number of
/// corners therefore grows with the logarithm of the history.
const RESOLUTION: f64 = 1.0 / 12.0;

/// The last moment at which no more than `used` was in use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Corner {
    /// Seconds on the monotonic clock.
    pub at: f64,
    pub used: f64,
    /// The rise from the previous corner, or the largest such rise if corners were merged there.
    pub step: f64,
}

#[derive(Default)]
pub(super) struct Floor(Vec<Corner>);

impl Floor {
    /// The corners in order of time, which is also in order of use. The last is the latest reading.
    pub(super) fn corners(&self) -> &[Corner] {
        &self.0
    }

    pub(super) fn record(&mut self, at: f64, used: f64) {
        let kept = self.0.partition_point(|corner| corner.used < used);
        self.0.truncate(kept);
        let step = self.0.last().map_or(0.0, |previous| used - previous.used);
        self.0.push(Corner { at, used, step });
        let expired = self.0.partition_point(|corner| corner.at < at - HISTORY);
        self.0.drain(..expired);
        self.merge_old_corners(at);
    }

    /// Turns all growth after the time `since` into one step.
    pub(super) fn forget_since(&mut self, since: f64) {
        if let Some(latest) = self.0.pop() {
            self.0.retain(|corner| corner.at <= since);
            self.record(latest.at, latest.used);
        }
    }

    fn merge_old_corners(&mut self, now: f64) {
        let mut index = 1;
        while let Some(&[before, corner, after, next]) = self.0.get(index - 1..index + 3) {
            // The corner before a large step is the one that lies on the trend, so it stays.
            let starts_large_step = after.step > 2.0 * corner.step.max(next.step);
            if after.at - before.at < RESOLUTION * (now - after.at) && !starts_large_step {
                self.0[index + 1].step = after.step.max(corner.step);
                self.0.remove(index);
            }
            index += 1;
        }
    }
}
