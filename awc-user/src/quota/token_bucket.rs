//! Rate limits, with a token bucket for each key. A new bucket is full, so a full one can be
//! dropped.

use std::{collections::HashMap, hash::Hash, time::Duration};

use awc_sys::process::monotonic;
use parking_lot::Mutex;

use super::{Class, Limit, Refusal};

const SECOND: Duration = Duration::from_secs(1);
/// Tokens are counted in billionths, so that each nanosecond refills a whole number of those.
const TOKEN: u128 = SECOND.as_nanos();

/// A rate limit. If either number is zero, there is no limit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rate {
    pub per_second: u32,
    pub burst: u32,
    /// The config key that set `per_second`.
    pub key: String,
}

struct Bucket {
    /// The billionths of a token that the bucket is short of being full.
    spent: u128,
    per_second: u32,
    at: Duration,
    /// The start of the current second and the attempts since then, which a refusal reports.
    attempts: (Duration, u32),
}

impl Bucket {
    fn refill(&mut self, now: Duration) {
        // If the clock steps back, the tokens stay, and refilling continues from the new time.
        let gained = now.saturating_sub(self.at).as_nanos() * u128::from(self.per_second);
        (self.spent, self.at) = (self.spent.saturating_sub(gained), now);
        if now.abs_diff(self.attempts.0) >= SECOND {
            self.attempts = (now, 0);
        }
    }
}

pub(crate) struct Buckets<K> {
    limit: &'static Limit,
    buckets: Mutex<HashMap<K, Bucket>>,
}

impl<K: Hash + Eq + Clone> Buckets<K> {
    pub(crate) fn new(limit: &'static Limit) -> Self {
        let buckets = Mutex::default();
        Self { limit, buckets }
    }

    pub(crate) fn take(&self, key: &K, rate: &Rate) -> Result<(), Refusal> {
        self.take_at(key, rate, monotonic)
    }

    /// Returns the most tokens that are missing from the bucket of any key that `is_shown` accepts.
    pub(crate) fn spent(&self, is_shown: impl Fn(&K) -> bool) -> u64 {
        let mut buckets = self.buckets.lock();
        let now = monotonic();
        let chosen = buckets.iter_mut().filter(|(key, _)| is_shown(key));
        let spent = chosen.map(|(_, bucket)| {
            bucket.refill(now);
            bucket.spent.div_ceil(TOKEN)
        });
        u64::try_from(spent.max().unwrap_or(0)).unwrap_or(u64::MAX)
    }

    /// The clock is read under the lock, so that racing callers never see time go backwards.
    fn take_at(&self, key: &K, rate: &Rate, clock: impl Fn() -> Duration) -> Result<(), Refusal> {
        if rate.per_second == 0 || rate.burst == 0 {
            return Ok(());
        }
        let mut buckets = self.buckets.lock();
        let now = clock();
        if buckets.len() == buckets.capacity() && !buckets.contains_key(key) {
            buckets.retain(|_, bucket| {
                bucket.refill(now);
                bucket.spent > 0
            });
            // Reserve as much room again, so that this sweep costs amortised constant time per key.
            let kept = buckets.len();
            buckets.reserve(kept);
        }
        let bucket = buckets.entry(key.clone()).or_insert(Bucket {
            spent: 0,
            per_second: rate.per_second,
            at: now,
            attempts: (now, 0),
        });
        bucket.refill(now);
        bucket.per_second = rate.per_second;
        bucket.attempts.1 = bucket.attempts.1.saturating_add(1);
        let lacking = (bucket.spent + TOKEN).saturating_sub(u128::from(rate.burst) * TOKEN);
        if lacking == 0 {
            bucket.spent += TOKEN;
            return Ok(());
        }
        let retry_after = Duration::from_nanos_u128(lacking.div_ceil(rate.per_second.into()));
        let class = Class::Capacity { retry_after };
        let refusal = (self.limit).refuse(class, rate.per_second, bucket.attempts.1);
        let note = format!("the burst of {} is used up", rate.burst);
        let refusal = refusal.set_by(&rate.key).note(note);
        Err(refusal.detail("burst", rate.burst))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quota::limits::API_RATE;

    fn take(buckets: &Buckets<u32>, key: u32, millis: u64) -> Result<(), Refusal> {
        let rate = Rate {
            per_second: 10,
            burst: 3,
            ..Rate::default()
        };
        buckets.take_at(&key, &rate, || Duration::from_millis(millis))
    }

    fn drain(buckets: &Buckets<u32>, key: u32, millis: u64) -> usize {
        let taken = (0..9).map_while(|_| take(buckets, key, millis).ok());
        taken.count()
    }

    #[test]
    fn each_bucket_starts_full_and_refills_up_to_its_burst() {
        let buckets = Buckets::new(API_RATE);
        assert_eq!(drain(&buckets, 1, 0), 3);
        assert_eq!(drain(&buckets, 2, 0), 3);
        let retry_after = Duration::from_millis(60);
        let refusal = take(&buckets, 1, 40).unwrap_err();
        assert_eq!(refusal.info().class, Class::Capacity { retry_after });
        assert_eq!(drain(&buckets, 1, 100), 1);
        assert_eq!(drain(&buckets, 1, 100_000), 3);
    }

    #[test]
    fn a_step_back_loses_neither_tokens_nor_time() {
        let buckets = Buckets::new(API_RATE);
        take(&buckets, 1, 100_000).unwrap();
        assert_eq!(drain(&buckets, 1, 5000), 2);
        assert_eq!(drain(&buckets, 1, 5200), 2);
    }

    #[test]
    fn only_full_buckets_are_forgotten() {
        let buckets = Buckets::new(API_RATE);
        for key in 1..10_000 {
            take(&buckets, key, u64::from(key) * 100).unwrap();
        }
        assert!(buckets.buckets.lock().len() < 16);
        assert_eq!(drain(&buckets, 0, 2_000_000), 3);
        (1..100).for_each(|key| take(&buckets, key, 2_000_000).unwrap());
        assert_eq!(drain(&buckets, 0, 2_000_000), 0);
    }
}
