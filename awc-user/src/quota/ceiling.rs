//! An amount that is bounded for each key and in all. Both bounds are checked and taken under one
//! lock, only a guard's drop gives back, and a key that holds nothing takes no memory.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use parking_lot::Mutex;

use super::{Limit, Refusal};

/// A limit with its value.
type Bound = (&'static Limit, u64);

pub(crate) struct Ceiling<K> {
    each: Bound,
    all: Option<Bound>,
    ledger: Arc<Mutex<Ledger<K>>>,
}

struct Ledger<K> {
    total: u64,
    holders: HashMap<K, Holder>,
    free_numbers: Vec<usize>,
}

struct Holder {
    amount: u64,
    number: usize,
}

#[must_use = "dropping it gives the amount back"]
pub(crate) struct Held<K: Hash + Eq> {
    ledger: Arc<Mutex<Ledger<K>>>,
    key: K,
    amount: u64,
    number: usize,
}

impl<K: Hash + Eq + Clone> Ceiling<K> {
    pub(crate) fn new(each: Bound, all: Option<Bound>) -> Self {
        let ledger = Arc::new(Mutex::new(Ledger {
            total: 0,
            holders: HashMap::new(),
            free_numbers: Vec::new(),
        }));
        Self { each, all, ledger }
    }

    /// An amount of zero counts as one.
    pub(crate) fn claim(&self, key: &K, amount: u64) -> Result<Held<K>, Refusal> {
        self.claim_up_to(key, amount, self.each.1)
    }

    /// The same for a key that has a bound of its own.
    pub(crate) fn claim_up_to(&self, key: &K, amount: u64, each: u64) -> Result<Held<K>, Refusal> {
        let amount = amount.max(1);
        let ledger = &mut *self.ledger.lock();
        let own = ledger.holders.get(key).map_or(0, |holder| holder.amount);
        for (bound, used) in [(Some((self.each.0, each)), own), (self.all, ledger.total)] {
            let wanted = used.saturating_add(amount);
            if let Some((limit, most)) = bound.filter(|&(_, most)| wanted > most) {
                return Err(limit.full(most, wanted));
            }
        }
        Ok(self.hold(ledger, key, amount))
    }

    /// Counts one that exists already, even past the bounds.
    pub(crate) fn assume(&self, key: &K) -> Held<K> {
        self.hold(&mut self.ledger.lock(), key, 1)
    }

    fn hold(&self, ledger: &mut Ledger<K>, key: &K, amount: u64) -> Held<K> {
        let next = ledger.holders.len();
        let holder = ledger.holders.entry(key.clone()).or_insert_with(|| Holder {
            amount: 0,
            number: ledger.free_numbers.pop().unwrap_or(next),
        });
        holder.amount += amount;
        ledger.total += amount;
        Held {
            ledger: self.ledger.clone(),
            key: key.clone(),
            amount,
            number: holder.number,
        }
    }

    /// The use of each of its limits: by the greatest holder that `is_shown` picks, and by all.
    pub(crate) fn usage(&self, is_shown: impl Fn(&K) -> bool) -> Vec<(&'static Limit, u64)> {
        let ledger = self.ledger.lock();
        let shown = ledger.holders.iter().filter(|(key, _)| is_shown(key));
        let most = shown.map(|(_, holder)| holder.amount).max().unwrap_or(0);
        let all = self.all.map(|(limit, _)| (limit, ledger.total));
        all.into_iter().chain([(self.each.0, most)]).collect()
    }

    /// The [numbers](Held::number) of the holders that `is_shown` picks.
    pub(crate) fn numbers(&self, is_shown: impl Fn(&K) -> bool) -> Vec<usize> {
        let ledger = self.ledger.lock();
        let shown = ledger.holders.iter().filter(|(key, _)| is_shown(key));
        shown.map(|(_, holder)| holder.number).collect()
    }
}

impl<K: Hash + Eq> Held<K> {
    /// A small number that no other key has for as long as this one holds anything.
    pub(crate) fn number(&self) -> usize {
        self.number
    }
}

impl<K: Hash + Eq> Drop for Held<K> {
    fn drop(&mut self) {
        let ledger = &mut *self.ledger.lock();
        ledger.total -= self.amount;
        if let Some(holder) = ledger.holders.get_mut(&self.key) {
            holder.amount -= self.amount;
            if holder.amount == 0 {
                ledger.holders.remove(&self.key);
                ledger.free_numbers.push(self.number);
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
        let ceiling = &Ceiling::new((TENANT_WAITERS, 40), Some((WAITERS, 100)));
        let grab =
            |key| move || Vec::from_iter((0..99).filter_map(|_| ceiling.claim(&key, 1).ok()));
        let held = thread::scope(|scope| {
            let racers = [0, 0, 1, 1, 2, 2].map(|key| scope.spawn(grab(key)));
            racers.map(|racer| racer.join().unwrap())
        });
        assert_eq!(held.iter().flatten().count(), 100);
        assert!(held.chunks(2).all(|key| key[0].len() + key[1].len() <= 40));
        drop(held);
        assert_eq!(ceiling.usage(|_| true), [(WAITERS, 0), (TENANT_WAITERS, 0)]);
        assert!(ceiling.ledger.lock().holders.is_empty());
    }

    #[test]
    fn a_number_is_reused_only_once_its_key_holds_nothing() {
        let ceiling = Ceiling::new((TENANT_WAITERS, 9), None);
        let claim = |key| ceiling.claim(&key, 1).unwrap();
        let (first, again, other) = (claim('a'), claim('a'), claim('b'));
        assert_eq!([&first, &again, &other].map(Held::number), [0, 0, 1]);
        drop(first);
        let third = claim('c');
        drop(again);
        assert_eq!([&third, &claim('d')].map(Held::number), [2, 0]);
    }
}
