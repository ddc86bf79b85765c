//! Runs one piece of work at a time for each key, and gives its result to every caller that waited.
//! If the caller that runs the work (the leader) is cancelled or fails, the next one runs its own.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Mutex},
};

use tokio::sync::OnceCell;

use super::lock;

/// `F` is the leader's latest failed attempt, which a caller that times out can report.
pub(crate) struct SingleFlight<K, V, F = ()>(Mutex<HashMap<K, SharedFlight<V, F>>>);

struct SharedFlight<V, F> {
    flight: Arc<Flight<V, F>>,
    participants: usize,
}

struct Flight<V, F> {
    result: OnceCell<V>,
    last_failure: Mutex<Option<F>>,
}

pub(crate) struct Participant<'f, K: Hash + Eq, V, F> {
    flights: &'f SingleFlight<K, V, F>,
    key: K,
    flight: Arc<Flight<V, F>>,
    /// Whether no other caller had joined this key.
    pub is_first: bool,
}

impl<K, V, F> Default for SingleFlight<K, V, F> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq + Clone, V, F> SingleFlight<K, V, F> {
    pub(crate) fn join(&self, key: K) -> Participant<'_, K, V, F> {
        let mut flights = lock(&self.0);
        let shared = flights.entry(key.clone()).or_insert_with(|| SharedFlight {
            flight: Arc::new(Flight {
                result: OnceCell::new(),
                last_failure: Mutex::new(None),
            }),
            participants: 0,
        });
        shared.participants += 1;
        Participant {
            flights: self,
            key,
            flight: Arc::clone(&shared.flight),
            is_first: shared.participants == 1,
        }
    }
}

impl<K: Hash + Eq, V: Clone, F> Participant<'_, K, V, F> {
    /// Waits for the result, and runs `work` if this caller becomes the leader. An `Err` from
    /// `work` is not shared.
    pub(crate) async fn share<E>(&self, work: impl Future<Output = Result<V, E>>) -> Result<V, E> {
        self.flight.result.get_or_try_init(|| work).await.cloned()
    }

    pub(crate) fn set_last_failure(&self, last_failure: F) {
        *lock(&self.flight.last_failure) = Some(last_failure);
    }

    pub(crate) fn last_failure(&self) -> Option<F>
    where
        F: Clone,
    {
        lock(&self.flight.last_failure).clone()
    }
}

impl<K: Hash + Eq, V, F> Drop for Participant<'_, K, V, F> {
    fn drop(&mut self) {
        let mut flights = lock(&self.flights.0);
        if let Some(shared) = flights.get_mut(&self.key)
            && Arc::ptr_eq(&shared.flight, &self.flight)
        {
            shared.participants -= 1;
            // A finished flight is removed at once, or new callers could keep a failure alive.
            if shared.participants == 0 || self.flight.result.initialized() {
                flights.remove(&self.key);
            }
        }
    }
}
