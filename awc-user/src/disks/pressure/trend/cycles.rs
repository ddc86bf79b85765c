//! Learns how much a volume keeps taking and giving back, as with temporary files and rotated logs.

/// One or two deletions are a clean-up. This many are a habit.
const FALLS_FOR_A_HABIT: u32 = 3;
/// A habit is forgotten when this many of its periods have passed without a fall.
const PERIODS_REMEMBERED: f64 = 8.0;
/// A swing is less than twice the size of the largest counter that sees it. The rest is a margin.
const MARGIN: f64 = 4.0;
/// Growth this many times faster than anything in a habit is not part of that habit.
const FASTER: f64 = 4.0;

#[derive(Default)]
pub(super) struct Cycles {
    /// One counter for each power of two, up to the largest rise that the volume has shown.
    counters: Vec<Counter>,
    latest: Option<(f64, f64)>,
    least_used: f64,
}

impl Cycles {
    pub(super) fn record(&mut self, now: f64, used: f64) {
        let Some((then, used_then)) = self.latest.replace((now, used)) else {
            self.least_used = used;
            return;
        };
        self.least_used = self.least_used.min(used);
        let mut size = self.counters.last().map_or(1.0, |last| 2.0 * last.size);
        while size <= used - self.least_used {
            self.counters.push(Counter {
                size,
                has_risen: true,
                extreme: used,
                ..Counter::default()
            });
            size *= 2.0;
        }
        let rate = (used - used_then) / (now - then);
        for counter in &mut self.counters {
            counter.record(now, used, rate);
        }
    }

    /// Whether the volume has lately kept giving back as much as `growth`, taken at about `rate`.
    pub(super) fn explain(&self, now: f64, growth: f64, rate: f64) -> bool {
        self.counters.iter().any(|counter| {
            counter.falls >= FALLS_FOR_A_HABIT
                && counter.is_remembered(now)
                && growth < MARGIN * counter.size
                && rate < FASTER * counter.fastest_before
        })
    }
}

/// Counts the times that use rose by at least `size` and then fell by at least `size`.
#[derive(Default)]
struct Counter {
    size: f64,
    has_risen: bool,
    /// The most that has been used since the last rise, or the least since the last fall.
    extreme: f64,
    falls: u32,
    fell_at: f64,
    /// The longest of the recent times between two falls.
    period: f64,
    /// The fastest growth between two readings, since the last fall and in the cycles before it.
    fastest_since: f64,
    fastest_before: f64,
}

impl Counter {
    fn record(&mut self, now: f64, used: f64, rate: f64) {
        self.fastest_since = self.fastest_since.max(rate);
        self.extreme = match self.has_risen {
            true => self.extreme.max(used),
            false => self.extreme.min(used),
        };
        if (used - self.extreme).abs() >= self.size {
            if self.has_risen {
                self.count_fall(now);
            }
            (self.has_risen, self.extreme) = (!self.has_risen, used);
        }
    }

    fn count_fall(&mut self, now: f64) {
        /// How much of the period and of the fastest growth is carried over to the next cycle.
        const DECAY: f64 = 0.9;
        if self.falls > 1 && !self.is_remembered(now) {
            self.falls = 1;
        }
        self.period = match self.falls {
            0 | 1 => now - self.fell_at,
            _ => (now - self.fell_at).max(DECAY * self.period),
        };
        self.fastest_before = self.fastest_since.max(DECAY * self.fastest_before);
        (self.falls, self.fell_at, self.fastest_since) = (self.falls.saturating_add(1), now, 0.0);
    }

    fn is_remembered(&self, now: f64) -> bool {
        now - self.fell_at < PERIODS_REMEMBERED * self.period
    }
}
