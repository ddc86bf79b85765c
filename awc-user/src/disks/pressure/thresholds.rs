//! A volume's reserve, and the five amounts of free space at which its levels begin.

use super::{Level, recovery_threshold};

const MAX_DEFAULT_RESERVE: u64 = 50 << 30;

/// The config keys of levels 1 to 5.
pub(crate) const THRESHOLD_KEYS: [&str; 5] = [
    "cache_eviction_free_bytes",
    "prefetch_disabled_free_bytes",
    "new_mounts_disabled_free_bytes",
    "upper_writes_at_risk_free_bytes",
    "emergency_free_bytes",
];

/// What the config sets for one volume. The rest follows from the volume's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reserve {
    pub bytes: Option<u64>,
    pub thresholds: [Option<u64>; 5],
}

/// Two thresholds that are not strictly ordered. Each is given as its index and its bytes.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} ({} bytes) must be above {} ({} bytes); change one of them, or set min_free_bytes, from which unset thresholds follow",
    THRESHOLD_KEYS[upper.0], upper.1, THRESHOLD_KEYS[lower.0], lower.1
)]
pub(crate) struct OrderError {
    /// The index of the threshold to report, which is one that the config sets.
    pub key_index: usize,
    upper: (usize, u64),
    lower: (usize, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Thresholds {
    pub reserve: u64,
    /// The free bytes at which levels 1 to 5 begin.
    pub bytes: [u64; 5],
}

impl Reserve {
    pub(crate) fn resolve(&self, total_bytes: u64) -> Result<Thresholds, OrderError> {
        let mut resolved = self.derived(total_bytes);
        for (bytes, set) in resolved.bytes.iter_mut().zip(self.thresholds) {
            *bytes = set.unwrap_or(*bytes);
        }
        self.check_order(resolved.bytes.map(Some))?;
        Ok(resolved)
    }

    /// For a volume of unknown size, checks only the thresholds that do not depend on it.
    pub(crate) fn check(&self, total_bytes: Option<u64>) -> Result<(), OrderError> {
        match total_bytes.or(self.bytes) {
            Some(total_bytes) => self.resolve(total_bytes).map(drop),
            None => self.check_order(self.thresholds),
        }
    }

    fn check_order(&self, thresholds: [Option<u64>; 5]) -> Result<(), OrderError> {
        let indexed = (0..).zip(thresholds);
        let known = indexed.filter_map(|(index, bytes)| Some((index, bytes?)));
        for (upper, lower) in known.clone().zip(known.skip(1)) {
            // Two derived thresholds tie only if the reserve is about zero, which turns levels off.
            let is_set = |&index: &usize| self.thresholds[index].is_some();
            let set = [lower.0, upper.0].into_iter().find(is_set);
            if let Some(key_index) = set.filter(|_| upper.1 <= lower.1) {
                return Err(OrderError {
                    key_index,
                    upper,
                    lower,
                });
            }
        }
        Ok(())
    }

    /// The thresholds that follow from the reserve alone.
    pub(crate) fn derived(&self, total_bytes: u64) -> Thresholds {
        let reserve = (self.bytes).unwrap_or(MAX_DEFAULT_RESERVE.min(total_bytes / 20));
        let thirds = |count: u128| u64::try_from(u128::from(reserve) * count / 3);
        Thresholds {
            reserve,
            bytes: [9, 6, 3, 2, 1].map(|count| thirds(count).unwrap_or(u64::MAX)),
        }
    }
}

impl Thresholds {
    /// The free bytes above which no level holds.
    pub(crate) fn free_bytes_for_normal(&self) -> u64 {
        recovery_threshold(self.bytes[0])
    }

    /// Levels 1 to 5, each with the free bytes at which it begins.
    pub(crate) fn by_level(&self) -> impl Iterator<Item = (Level, u64)> + use<> {
        Level::ALL.into_iter().skip(1).zip(self.bytes)
    }

    /// The first level above `level` that `free_bytes` has not reached, and the bytes until it.
    pub(crate) fn next_above(&self, level: Level, free_bytes: u64) -> Option<(Level, u64)> {
        let (next, at) = (self.by_level()).find(|&(next, at)| next > level && free_bytes > at)?;
        Some((next, free_bytes - at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_default_reserve_is_the_lesser_of_50_gib_and_a_twentieth() {
        let reserve = |total| Reserve::default().resolve(total).unwrap().reserve;
        assert_eq!(reserve(100 * GIB), 5 * GIB);
        assert_eq!(reserve(4096 * GIB), 50 * GIB);
    }

    #[test]
    fn a_set_reserve_is_exact_even_beyond_the_volume() {
        let reserve = Reserve {
            bytes: Some(300),
            ..Reserve::default()
        };
        let thresholds = reserve.resolve(10).unwrap();
        assert_eq!(thresholds.bytes, [900, 600, 300, 200, 100]);
    }

    #[test]
    fn a_single_threshold_must_fit_between_its_neighbours() {
        let with_second = |bytes| Reserve {
            bytes: Some(300),
            thresholds: [None, Some(bytes), None, None, None],
        };
        assert_eq!(with_second(301).resolve(0).unwrap().bytes[1], 301);
        assert_eq!(with_second(300).resolve(0).unwrap_err().lower, (2, 300));
        assert_eq!(with_second(900).resolve(0).unwrap_err().upper, (0, 900));
    }

    #[test]
    fn the_next_level_skips_those_already_reached_by_other_means() {
        let thresholds = Reserve::default().derived(6000);
        let next = |level, free| thresholds.next_above(level, free);
        assert_eq!(next(Level::Normal, 1000), Some((Level::CacheEviction, 100)));
        let expected = Some((Level::UpperWritesAtRisk, 800));
        assert_eq!(next(Level::NewMountsDisabled, 1000), expected);
        assert_eq!(next(Level::Normal, 100), None);
    }
}
