//! Estimates how fast a volume is filling, from the last few seconds of readings.

use std::{collections::VecDeque, time::Duration};

const WINDOW: Duration = Duration::from_secs(5);
/// Readings closer together than this say little about a rate.
const SPACING: Duration = Duration::from_millis(200);

/// Recent readings of free space, each with its time.
#[derive(Default)]
pub(crate) struct Trend {
    earlier: VecDeque<(Duration, u64)>,
    latest: (Duration, u64),
}

impl Trend {
    pub(crate) fn record(&mut self, now: Duration, free_bytes: u64) {
        self.latest = (now, free_bytes);
        // One reading from before the window stays, for polls that are slower than the window.
        while (self.earlier.get(1)).is_some_and(|&(at, _)| at + WINDOW <= now) {
            self.earlier.pop_front();
        }
        if (self.earlier.back()).is_none_or(|&(at, _)| at + SPACING <= now) {
            self.earlier.push_back(self.latest);
        }
    }

    /// The bytes lost each second, or `None` unless space is being lost. It is measured from the
    /// peak of free space, so that neither a quiet spell nor a deletion hides a burst that follows.
    pub(crate) fn fill_rate(&self) -> Option<u64> {
        let (now, free) = self.latest;
        let old_enough = self.earlier.iter().filter(|&&(at, _)| at + SPACING <= now);
        let &(at, peak) = old_enough.max_by_key(|&&(_, free)| free)?;
        let rate = u128::from(peak.checked_sub(free)?) * 1_000_000 / (now - at).as_micros();
        u64::try_from(rate).ok().filter(|&rate| rate > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rate_after(readings: &[u64]) -> Option<u64> {
        let mut trend = Trend::default();
        for (second, &free) in (0..).zip(readings) {
            trend.record(Duration::from_secs(second), free);
        }
        trend.fill_rate()
    }

    #[test]
    fn a_burst_is_not_diluted_by_what_came_before() {
        assert_eq!(rate_after(&[900, 900, 900, 800, 700]), Some(100));
        assert_eq!(rate_after(&[100, 50, 900, 800, 700]), Some(100));
    }

    #[test]
    fn there_is_no_rate_once_space_holds_or_returns() {
        assert_eq!(rate_after(&[900, 500, 500, 500, 500, 500, 500]), None);
        assert_eq!(rate_after(&[500, 400, 900]), None);
        assert_eq!(rate_after(&[500]), None);
    }
}
