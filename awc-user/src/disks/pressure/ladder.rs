//! One volume's level. It rises at once, and falls only when its reason has been gone, by a
//! margin, for `relax_after`.

use std::{fmt, time::Duration};

use awc_sys::space::Space;
use awc_text::Bytes;

use super::{BasisPoints, Level, Policy, Source, Stall, Thresholds, WINDOW};

/// A level holds until free bytes or inodes are a twentieth above its threshold.
const SPACE_MARGIN: u64 = 20;
/// Stall is noisier: a level holds until it is a fifth below the threshold.
const STALL_MARGIN: u64 = 5;

/// The free bytes or inodes above which a level that begins at `threshold` no longer holds.
pub(crate) fn recovery_threshold(threshold: u64) -> u64 {
    threshold.saturating_add(threshold / SPACE_MARGIN)
}

pub(crate) struct Inputs<'a> {
    pub space: Space,
    pub thresholds: Thresholds,
    pub stalls: &'a [Stall],
}

/// Why a volume is at its level. Each variant has the measurement, and then the threshold that the
/// measurement has passed or is within the margin of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    FreeBytes(u64, u64),
    FreeInodes(u64, u64),
    StallSome(Source, BasisPoints, BasisPoints),
    StallFull(Source, BasisPoints, BasisPoints),
}

impl Cause {
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::FreeBytes(..) => "free_bytes",
            Self::FreeInodes(..) => "free_inodes",
            Self::StallSome(..) => "stall_some",
            Self::StallFull(..) => "stall_full",
        }
    }

    fn has_passed(self) -> bool {
        match self {
            Self::FreeBytes(free, at) | Self::FreeInodes(free, at) => free <= at,
            Self::StallSome(_, share, at) | Self::StallFull(_, share, at) => share >= at,
        }
    }

    fn holds(self) -> bool {
        match self {
            Self::FreeBytes(free, at) | Self::FreeInodes(free, at) => {
                free <= recovery_threshold(at)
            }
            Self::StallSome(_, share, at) | Self::StallFull(_, share, at) => {
                share.0 >= at.0 - at.0 / STALL_MARGIN
            }
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (below, above) = match self.has_passed() {
            true => ("at or below", "at or above"),
            false => ("barely above", "barely below"),
        };
        let mut stall = |what: &str, source: Source, share, at| {
            let (window, source) = (WINDOW.as_secs(), source.label());
            write!(f, "I/O {what} for {share} of the last {window} s ")?;
            write!(f, "({source}), {above} {at}")
        };
        match *self {
            Self::StallSome(source, share, at) => stall("was slow", source, share, at),
            Self::StallFull(source, share, at) => stall("stood still", source, share, at),
            Self::FreeBytes(free, at) => write!(f, "{} free, {below} {}", Bytes(free), Bytes(at)),
            Self::FreeInodes(free, at) => write!(f, "{free} inodes free, {below} {at}"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Ladder {
    level: Level,
    /// For each level, the last time that a cause called for the level, and that cause.
    needed: [Option<(Duration, Cause)>; 6],
}

impl Ladder {
    pub(crate) fn level(&self) -> Level {
        self.level
    }

    /// Returns `None` at `NORMAL`.
    pub(crate) fn cause(&self) -> Option<Cause> {
        Some(self.needed[self.level.number()]?.1)
    }

    pub(crate) fn step(&mut self, policy: &Policy, inputs: &Inputs<'_>, now: Duration) {
        let mut rules = rules(policy, inputs);
        let passed = rules.iter().filter(|(_, cause)| cause.has_passed());
        self.level = passed.fold(self.level, |level, &(other, _)| level.max(other));

        // If several rules call for one level the last wins, so those that have passed go last.
        rules.sort_by_key(|(_, cause)| cause.has_passed());
        for (level, cause) in rules {
            if level <= self.level && cause.holds() {
                self.needed[level.number()] = Some((now, cause));
            }
        }
        for needed in &mut self.needed {
            needed.take_if(|&mut (at, _)| at < now && now - at >= policy.relax_after);
        }
        let highest = self.needed.iter().rposition(Option::is_some);
        self.level = Level::ALL[highest.unwrap_or(0)];
    }
}

/// Every way to reach a level. An absent input has no rule.
fn rules(policy: &Policy, inputs: &Inputs<'_>) -> Vec<(Level, Cause)> {
    let mut rules = Vec::new();
    for stall in inputs.stalls.iter().rev() {
        let some = Cause::StallSome(stall.source, stall.some, policy.stall_some);
        let full = Cause::StallFull(stall.source, stall.full, policy.stall_full);
        rules.push((Level::PrefetchDisabled, some));
        rules.push((Level::NewMountsDisabled, full));
    }
    if let Some(inodes) = inputs.space.inodes {
        let cause = Cause::FreeInodes(inodes.free, policy.inode_floor(inodes.total));
        rules.push((Level::NewMountsDisabled, cause));
    }
    let free = inputs.space.free_bytes;
    let levels = inputs.thresholds.by_level();
    rules.extend(levels.map(|(level, at)| (level, Cause::FreeBytes(free, at))));
    rules
}

#[cfg(test)]
mod tests;
