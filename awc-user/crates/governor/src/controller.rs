//! Moves the concurrency limit between its floor and its counter, as a pure function of the waits.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Lane, Settings, claim::LANES};

/// Intervals spent at the floor, with a queue still standing, before higher limits are tried.
const INTERVALS_BEFORE_PROBE: u32 = 10;

#[derive(Debug)]
pub(crate) struct Controller {
    settings: Settings,
    limit: u32,
    /// For each lane, the time since which every wait has been over the lane's target.
    over_since: [Option<Instant>; LANES],
    intervals_at_floor: u32,
}

impl Controller {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            settings: settings.clone(),
            limit: settings.max_concurrency,
            over_since: [None; LANES],
            intervals_at_floor: 0,
        }
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    /// Records a wait within target. That adds a slot, unless another lane is over its target,
    /// because frequent cheap calls would otherwise undo every shrink.
    pub(crate) fn short_wait(&mut self, lane: Lane) {
        self.queue_drained(lane);
        if self.is_healthy() {
            self.limit = (self.limit + 1).min(self.settings.max_concurrency);
        }
    }

    /// Records that a parked claim was admitted, or reached its deadline, after `wait`.
    pub(crate) fn waited(&mut self, lane: Lane, wait: Duration, now: Instant) {
        if wait <= self.settings.target(lane) {
            return self.short_wait(lane);
        }
        let since = *self.over_since[lane as usize].get_or_insert(now);
        if now.duration_since(since) >= self.settings.interval {
            // The limit takes one step per interval, however many lanes are over target.
            for since in self.over_since.iter_mut().flatten() {
                *since = now;
            }
            self.step();
        }
    }

    /// Records that the lane has no standing queue: a wait was short, or its last waiter left.
    pub(crate) fn queue_drained(&mut self, lane: Lane) {
        self.over_since[lane as usize] = None;
        if self.is_healthy() {
            self.intervals_at_floor = 0;
        }
    }

    fn is_healthy(&self) -> bool {
        self.over_since.iter().all(Option::is_none)
    }

    /// Shrinks the limit, or raises it after a long stay at the floor. A low limit can itself keep
    /// a queue standing under a load that the counter would serve, and then no short wait ever
    /// arrives.
    fn step(&mut self) {
        let (floor, counter) = (self.settings.floor(), self.settings.max_concurrency);
        if self.intervals_at_floor >= INTERVALS_BEFORE_PROBE {
            self.limit = (self.limit * 2).min(counter);
            if self.limit == counter {
                self.intervals_at_floor = 0;
            }
        } else if self.limit == floor {
            self.intervals_at_floor += 1;
        } else {
            self.limit = (self.limit * 3 / 4).max(floor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOW: Duration = Duration::from_secs(2);

    struct Run {
        controller: Controller,
        now: Instant,
    }

    impl Run {
        fn new() -> Self {
            Self {
                controller: Controller::new(&Settings::default()),
                now: Instant::now(),
            }
        }

        /// Advances by `millis`, samples each lane, and returns the limit.
        fn after(&mut self, millis: u64, lanes: &[Lane], wait: Duration) -> u32 {
            self.now += Duration::from_millis(millis);
            for &lane in lanes {
                self.controller.waited(lane, wait, self.now);
            }
            self.controller.limit()
        }

        fn overload(&mut self, intervals: usize) -> Vec<u32> {
            let limits = (0..intervals).map(|_| self.after(1000, Lane::ALL, SLOW));
            limits.collect()
        }
    }

    #[test]
    fn each_lane_shrinks_after_a_whole_interval_over_its_own_target() {
        for (lane, target) in [(Lane::Cheap, 5), (Lane::Read, 50), (Lane::Write, 500)] {
            let (target, mut run) = (Duration::from_millis(target), Run::new());
            let over = target + Duration::from_nanos(1);
            assert_eq!(run.after(0, &[lane], target), 100);
            assert_eq!(run.after(1000, &[lane], over), 100);
            assert_eq!(run.after(999, &[lane], over), 100);
            assert_eq!(run.after(1, &[lane], over), 75);
        }
    }

    #[test]
    fn a_short_wait_restarts_only_its_own_lanes_window() {
        for (quick, limit) in [(Lane::Write, 100), (Lane::Cheap, 75)] {
            let mut run = Run::new();
            run.after(0, &[Lane::Write], SLOW);
            run.after(500, &[quick], Duration::from_millis(1));
            assert_eq!(run.after(500, &[Lane::Write], SLOW), limit);
        }
    }

    #[test]
    fn zero_waits_climb_from_floor_to_ceiling_once_the_overload_ends() {
        let mut run = Run::new();
        assert_eq!(run.overload(10), [100, 75, 56, 42, 31, 23, 17, 12, 10, 10]);
        run.controller.short_wait(Lane::Cheap);
        assert_eq!(run.controller.limit(), 10, "other lanes are still queued");
        run.controller.queue_drained(Lane::Read);
        run.controller.queue_drained(Lane::Write);
        for expected in (11..=100).chain([100]) {
            run.controller.short_wait(Lane::Cheap);
            assert_eq!(run.controller.limit(), expected);
        }
    }

    #[test]
    fn a_long_stay_at_the_floor_probes_upwards() {
        let mut run = Run::new();
        run.overload(9);
        assert_eq!(run.overload(10), [10; 10]);
        assert_eq!(run.overload(5), [20, 40, 80, 100, 75]);
    }
}
