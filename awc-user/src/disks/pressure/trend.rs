//! Forecasts when a volume will run out of one resource, bytes or inodes, from readings of how much
//! of that resource is free.
//!
//! The [`Floor`] keeps the growth that has not been given back. A line is [fitted](fit) to the floor
//! over each of a series of windows, from two seconds to a week. Of the windows that show steady
//! growth, the steadiest gives the rate, unless another shows faster growth than that rate and its
//! bursts can explain. [`Cycles`] rules out growth of a size
//! that the volume keeps giving back.

mod cycles;
mod fit;
mod floor;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::time::Duration;

use cycles::Cycles;
use fit::Fit;
use floor::Floor;

/// The least time between the readings that are used. It bounds the work, and a fit needs three
/// rises, so it also keeps a burst of under a second from counting as a trend.
const SPACING: Duration = Duration::from_millis(400);
/// Growth that would take longer than this to fill the volume is not reported.
const HORIZON: Duration = Duration::from_secs(365 * 24 * 3600);

/// The history of one resource on one volume. All of the work is done in `record`.
#[derive(Default)]
pub(crate) struct Trend {
    floor: Floor,
    cycles: Cycles,
    sampled_at: Option<Duration>,
    free: Option<u64>,
    fit: Option<Fit>,
}

impl Trend {
    pub(crate) fn record(&mut self, now: Duration, free: u64, total: u64) {
        // Unlike what is free, what is used stays the same when the volume is resized, and when XFS
        // changes its inode total.
        self.record_used(now, free, total.saturating_sub(free) as f64);
    }

    /// Takes the rate from `used`, and the time that is left from that rate and `free`.
    pub(crate) fn record_used(&mut self, now: Duration, free: u64, used: f64) {
        self.free = Some(free);
        if self.sampled_at.is_some_and(|at| now < at + SPACING) {
            return;
        }
        self.sampled_at = Some(now);
        let now = now.as_secs_f64();
        let deleted = (self.floor.corners().last()).map_or(0.0, |latest| latest.used - used);
        self.floor.record(now, used);
        self.cycles.record(now, used);
        let earlier = self.fit;
        self.fit = self.best_fit(now, free as f64);
        // What a deletion leaves of the trend that it ended would pass for part of the next trend.
        if let Some(ended) = earlier
            && deleted > ended.burst
            && self.fit.is_none_or(|fit| fit.rate < ended.rate / 2.0)
        {
            self.floor.forget_since(ended.since);
        }
    }

    /// The whole bytes or inodes lost each second, or `None` unless the volume is filling.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "the rate is positive, and the cast saturates"
    )]
    pub(crate) fn fill_rate(&self) -> Option<u64> {
        self.fit.map(|fit| (fit.rate.round() as u64).max(1))
    }

    /// The time from the latest reading until nothing is free, or `None` unless the volume is
    /// filling or full.
    pub(crate) fn time_to_full(&self) -> Option<Duration> {
        match self.free? {
            0 => Some(Duration::ZERO),
            free => Duration::try_from_secs_f64(free as f64 / self.fit?.rate).ok(),
        }
    }

    fn best_fit(&self, now: f64, free: f64) -> Option<Fit> {
        let mut fits = fit::steady_windows(self.floor.corners());
        fits.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        let (mut best, mut burst) = (None::<Fit>, 0.0_f64);
        for fit in fits {
            burst = burst.max(fit.burst);
            // Growth that has taken two thirds of the room is reported even if it may be given back.
            let is_cycle =
                fit.growth < 2.0 * free && self.cycles.explain(now, fit.growth, fit.rate);
            if !is_cycle && best.is_none_or(|slower| fit.replaces(&slower, burst)) {
                best = Some(fit);
            }
        }
        best.filter(|fit| fit.rate * HORIZON.as_secs_f64() > free)
    }
}
