//! Fits a line to the recent part of the floor, and decides whether growth is following that line.
//!
//! The line is the edge of the floor's lower convex hull at the middle of the window. For a writer
//! that works in steps, that edge joins the moments just before the steps, so its slope is the same
//! wherever the window begins and ends. Neither a quiet spell at the start of the window nor a
//! temporary file at its end tilts the edge.

use super::floor::{Corner, HISTORY};

/// In seconds. It is also the shortest pause that can end a trend.
const SHORTEST_WINDOW: f64 = 2.0;
const WINDOW_RATIO: f64 = std::f64::consts::SQRT_2;
/// Growth is steady once it is this many times its largest burst, which takes three equal bursts.
const BURSTS_FOR_A_TREND: f64 = 2.5;
/// A trend has ended once growth is this many bursts behind it.
const BURSTS_MISSED: f64 = 2.0;
/// Growth that is ahead of a trend by up to this many bursts still belongs to the trend.
const BURST_MARGIN: f64 = 1.5;
/// Two rates count as the same if they differ by less than this share.
const TOLERANCE: f64 = 0.15;

/// Steady growth over one window.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fit {
    /// Bytes or inodes a second.
    pub rate: f64,
    /// The time of the first corner in the window.
    pub since: f64,
    /// The growth in the window that follows the line.
    pub growth: f64,
    /// The most by which growth has run ahead of the line and then waited for it.
    pub burst: f64,
}

impl Fit {
    /// Whether this fit is a better forecast than a `slower` one. `burst` is the largest burst of
    /// any fit that is no faster than this one.
    pub(super) fn replaces(&self, slower: &Self, burst: f64) -> bool {
        let excess = self.growth * (1.0 - slower.rate / self.rate);
        let is_faster = excess > (TOLERANCE * self.growth).max(BURST_MARGIN * burst);
        let is_steadier = self.growth / self.burst > slower.growth / slower.burst;
        is_faster || (is_steadier && self.growth > BURST_MARGIN * burst)
    }
}

/// The fit of each window that shows steady growth up to the latest corner.
pub(super) fn steady_windows(corners: &[Corner]) -> Vec<Fit> {
    let mut fits = Vec::new();
    let [oldest, _, _, .., latest] = corners else {
        return fits;
    };
    // The windows all end at the latest corner, so each extends the hull of the one before.
    let (mut hull, mut start) = (Vec::new(), corners.len());
    let mut window = SHORTEST_WINDOW;
    while window < HISTORY.min(2.0 * (latest.at - oldest.at)) {
        while start > 0 && corners[start - 1].at >= latest.at - window {
            start -= 1;
            extend_hull(&mut hull, corners[start]);
        }
        let middle = latest.at - window / 2.0;
        if let Some(edge) = hull.windows(2).find(|edge| edge[1].at <= middle) {
            let line = Line {
                through: edge[1],
                rate: slope(edge[1], edge[0]),
            };
            fits.extend(line.fit(&corners[start..], middle));
        }
        window *= WINDOW_RATIO;
    }
    fits
}

/// Adds an earlier corner to a lower convex hull that is listed latest first.
fn extend_hull(hull: &mut Vec<Corner>, earlier: Corner) {
    while let [.., after, corner] = hull[..]
        && slope(earlier, corner) >= slope(corner, after)
    {
        hull.pop();
    }
    hull.push(earlier);
}

fn slope(from: Corner, to: Corner) -> f64 {
    (to.used - from.used) / (to.at - from.at)
}

/// A line that no corner of the window lies below.
struct Line {
    through: Corner,
    rate: f64,
}

impl Line {
    fn height_of(&self, corner: Corner) -> f64 {
        corner.used - self.through.used - self.rate * (corner.at - self.through.at)
    }

    /// Returns `None` unless `corners` follow the line past the time `middle`, and have not fallen
    /// behind it since.
    fn fit(&self, corners: &[Corner], middle: f64) -> Option<Fit> {
        let (&first, &latest) = (corners.first()?, corners.last()?);
        let total = latest.used - first.used;
        let mut bursts = Bursts::starting_at(self.height_of(first));
        let mut step_starts: Vec<Corner> = Vec::new();
        let mut fit = None;
        for pair in corners.windows(2) {
            let (before, corner) = (pair[0], pair[1]);
            bursts.largest = bursts.largest.max(corner.step);
            bursts.record(self.height_of(before) + corner.step);
            let grown = before.used + corner.step - first.used;
            // Before most of the growth has been seen, the size of a burst is not known.
            if grown >= 0.6 * total {
                // A pause lowers the line, so the rate before the pause counts if it is higher.
                let rate = (self.rate).max((grown - bursts.largest) / (before.at - first.at));
                let (elapsed, later) = (latest.at - before.at, total - grown);
                if has_fallen_behind(rate, elapsed, later, bursts.largest) {
                    return None;
                }
            }
            bursts.record(self.height_of(corner));

            // XFS preallocates in steps that double, so the largest is always half of the growth.
            // Each step begins when the last is used up, so three large steps begin on one line.
            let waited =
                (step_starts.last()).map_or(total, |last| self.rate * (before.at - last.at));
            let is_large = corner.step.min(waited) >= total / 20.0;
            if is_large && self.height_of(before) < corner.step / 4.0 + total / 16.0 {
                step_starts.push(before);
            }
            let on_line = self.rate * (corner.at - first.at) + bursts.largest;
            let growth = on_line.min(corner.used - first.used);
            let rate = match step_starts[..] {
                _ if growth >= BURSTS_FOR_A_TREND * bursts.largest => self.rate,
                [earliest, _, .., last] => slope(earliest, last),
                _ => continue,
            };
            if corner.at > middle && self.height_of(corner) <= BURST_MARGIN * bursts.largest {
                fit = Some(Fit {
                    rate,
                    since: first.at,
                    growth,
                    burst: bursts.largest,
                });
            }
        }
        fit
    }
}

/// Whether `growth` in `elapsed` seconds shows that a trend at `rate` has stopped or slowed.
fn has_fallen_behind(rate: f64, elapsed: f64, growth: f64, burst: f64) -> bool {
    let expected = rate * elapsed;
    elapsed >= SHORTEST_WINDOW
        && expected - growth > (BURSTS_MISSED * burst).max(TOLERANCE * expected)
}

/// Finds the largest rise above a line that was followed by a fall towards the line.
struct Bursts {
    lowest: f64,
    highest_since: f64,
    largest: f64,
}

impl Bursts {
    fn starting_at(height: f64) -> Self {
        Self {
            lowest: height,
            highest_since: height,
            largest: 0.0,
        }
    }

    fn record(&mut self, height: f64) {
        self.largest = (self.largest).max(self.highest_since - height.max(self.lowest));
        self.highest_since = self.highest_since.max(height);
        if height < self.lowest {
            (self.lowest, self.highest_since) = (height, height);
        }
    }
}
