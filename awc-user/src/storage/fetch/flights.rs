//! One piece of work at a time for each key. Its result goes to all who waited for it, and if its
//! leader is cancelled or stands down, the next in line runs its own.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::lock;

/// `N` is a note that a leader leaves for those who give up waiting.
pub(crate) struct Flights<K, V, N = ()>(Mutex<HashMap<K, Seats<V, N>>>);

struct Seats<V, N> {
    flight: Arc<Flight<V, N>>,
    taken: usize,
}

struct Flight<V, N> {
    result: OnceCell<V>,
    note: Mutex<Option<N>>,
}

pub(crate) struct Seat<'f, K: Hash + Eq, V, N> {
    flights: &'f Flights<K, V, N>,
    key: K,
    flight: Arc<Flight<V, N>>,
    /// Whether nobody else was there.
    pub first: bool,
}

impl<K, V, N> Default for Flights<K, V, N> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq + Clone, V, N> Flights<K, V, N> {
    pub(crate) fn join(&self, key: K) -> Seat<'_, K, V, N> {
        let mut flights = lock(&self.0);
        let seats = flights.entry(key.clone()).or_insert_with(|| Seats {
            flight: Arc::new(Flight {
                result: OnceCell::new(),
                note: Mutex::new(None),
            }),
            taken: 0,
        });
        seats.taken += 1;
        Seat {
            flights: self,
            key,
            flight: Arc::clone(&seats.flight),
            first: seats.taken == 1,
        }
    }
}

impl<K: Hash + Eq, V: Clone, N> Seat<'_, K, V, N> {
    /// Waits for the result, running `work` if this seat comes to lead. An `Err` is the leader's alone.
    pub(crate) async fn share<E>(&self, work: impl Future<Output = Result<V, E>>) -> Result<V, E> {
        self.flight.result.get_or_try_init(|| work).await.cloned()
    }

    pub(crate) fn leave_note(&self, note: N) {
        *lock(&self.flight.note) = Some(note);
    }

    pub(crate) fn note(&self) -> Option<N>
    where
        N: Clone,
    {
        lock(&self.flight.note).clone()
    }
}

impl<K: Hash + Eq, V, N> Drop for Seat<'_, K, V, N> {
    fn drop(&mut self) {
        let mut flights = lock(&self.flights.0);
        if let Some(seats) = flights.get_mut(&self.key)
            && Arc::ptr_eq(&seats.flight, &self.flight)
        {
            seats.taken -= 1;
            // A finished flight goes at once, or a stream of callers would keep a failure alive.
            if seats.taken == 0 || self.flight.result.initialized() {
                flights.remove(&self.key);
            }
        }
    }
}
