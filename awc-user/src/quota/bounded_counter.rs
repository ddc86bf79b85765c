//! A counter with a limit for each key and an optional limit on the total. A claim checks both and
//! adds to both under one lock, and only dropping its permit subtracts. Idle keys use no memory.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

use super::{Limit, Refusal};

/// A limit with its value.
type Bound = (&'static Limit, u64);

pub(crate) struct BoundedCounter<K> {
    each: Bound,
    all: Option<Bound>,
    counts: Arc<Mutex<Counts<K>>>,
}

struct Counts<K> {
    total: u64,
    holders: HashMap<K, Holder>,
    free_indexes: Vec<usize>,
}

struct Holder {
    amount: u64,
    index: usize,
}

#[must_use = "dropping the permit releases its amount"]
pub(crate) struct CounterGuard<K: Hash + Eq> {
    counts: Arc<Mutex<Counts<K>>>,
    key: K,
    amount: u64,
    index: usize,
}

impl<K: Hash + Eq + Clone> BoundedCounter<K> {
    pub(crate) fn new(each: Bound, all: Option<Bound>) -> Self {
        let counts = Arc::new(Mutex::new(Counts {
            total: 0,
            holders: HashMap::new(),
            free_indexes: Vec::new(),
        }));
        Self { each, all, counts }
    }

    /// Claims `amount` for `key`. An amount of zero counts as one.
    pub(crate) fn claim(&self, key: &K, amount: u64) -> Result<CounterGuard<K>, Refusal> {
        self.claim_up_to(key, amount, self.each.1)
    }

    /// Like [`claim`](Self::claim), for a key that has its own limit, `each`.
    pub(crate) fn claim_up_to(
        &self,
        key: &K,
        amount: u64,
        each: u64,
    ) -> Result<CounterGuard<K>, Refusal> {
        let amount = amount.max(1);
        let counts = &mut *self.counts.lock();
        let own = counts.holders.get(key).map_or(0, |holder| holder.amount);
        for (bound, used) in [(Some((self.each.0, each)), own), (self.all, counts.total)] {
            let wanted = used.saturating_add(amount);
            if let Some((limit, most)) = bound.filter(|&(_, most)| wanted > most) {
                return Err(limit.full(most, wanted));
            }
        }
        Ok(self.hold(counts, key, amount))
    }

    /// Claims one without checking the limits, for something that exists already.
    pub(crate) fn claim_unchecked(&self, key: &K) -> CounterGuard<K> {
        self.hold(&mut self.counts.lock(), key, 1)
    }

    fn hold(&self, counts: &mut Counts<K>, key: &K, amount: u64) -> CounterGuard<K> {
        let next = counts.holders.len();
        let holder = counts.holders.entry(key.clone()).or_insert_with(|| Holder {
            amount: 0,
            index: counts.free_indexes.pop().unwrap_or(next),
        });
        holder.amount += amount;
        counts.total += amount;
        CounterGuard {
            counts: self.counts.clone(),
            key: key.clone(),
            amount,
            index: holder.index,
        }
    }

    /// Returns the total, and the most held by a key that `is_shown` accepts, each with its limit.
    pub(crate) fn usage(&self, is_shown: impl Fn(&K) -> bool) -> Vec<(&'static Limit, u64)> {
        let counts = self.counts.lock();
        let shown = counts.holders.iter().filter(|(key, _)| is_shown(key));
        let most = shown.map(|(_, holder)| holder.amount).max().unwrap_or(0);
        let all = self.all.map(|(limit, _)| (limit, counts.total));
        all.into_iter().chain([(self.each.0, most)]).collect()
    }

    /// Returns the [index](CounterGuard::index) of each key that `is_shown` accepts.
    pub(crate) fn indexes(&self, is_shown: impl Fn(&K) -> bool) -> Vec<usize> {
        let counts = self.counts.lock();
        let shown = counts.holders.iter().filter(|(key, _)| is_shown(key));
        shown.map(|(_, holder)| holder.index).collect()
    }
}

impl<K: Hash + Eq> CounterGuard<K> {
    /// Returns a small index that no other key has while this guard's key holds any guard.
    pub(crate) fn index(&self) -> usize {
        self.index
    }
}

impl<K: Hash + Eq> Drop for CounterGuard<K> {
    fn drop(&mut self) {
        let counts = &mut *self.counts.lock();
        counts.total -= self.amount;
        if let Some(holder) = counts.holders.get_mut(&self.key) {
            holder.amount -= self.amount;
            if holder.amount == 0 {
                counts.holders.remove(&self.key);
                counts.free_indexes.push(self.index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::quota::limits::{TENANT_WAITERS, WAITERS};

    #[test]
    fn racing_claims_cannot_pass_either_bound_together() {
        let counter = &BoundedCounter::new((TENANT_WAITERS, 40), Some((WAITERS, 100)));
        let grab =
            |key| move || Vec::from_iter((0..99).filter_map(|_| counter.claim(&key, 1).ok()));
        let held = thread::scope(|scope| {
            let racers = [0, 0, 1, 1, 2, 2].map(|key| scope.spawn(grab(key)));
            racers.map(|racer| racer.join().unwrap())
        });
        assert_eq!(held.iter().flatten().count(), 100);
        assert!(held.chunks(2).all(|key| key[0].len() + key[1].len() <= 40));
        drop(held);
        assert_eq!(counter.usage(|_| true), [(WAITERS, 0), (TENANT_WAITERS, 0)]);
        assert!(counter.counts.lock().holders.is_empty());
    }

    #[test]
    fn an_index_is_reused_only_once_its_key_holds_nothing() {
        let counter = BoundedCounter::new((TENANT_WAITERS, 9), None);
        let claim = |key| counter.claim(&key, 1).unwrap();
        let (first, again, other) = (claim('a'), claim('a'), claim('b'));
        let indexes = [&first, &again, &other].map(CounterGuard::index);
        assert_eq!(indexes, [0, 0, 1]);
        drop(first);
        let third = claim('c');
        drop(again);
        assert_eq!([&third, &claim('d')].map(CounterGuard::index), [2, 0]);
    }
}
