//! Limits the number, size and rate of reads from the store, and merges reads of the same object.

mod backoff;
mod limiter;
mod settings;
mod single_flight;
#[cfg(test)]
mod tests;
mod token_bucket;
mod wait_queue;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use backoff::BACKOFF;
pub(crate) use limiter::{Counters, Limiter, Permit};
pub(crate) use settings::{Limit, Refusal, Settings};
pub(crate) use single_flight::SingleFlight;

/// Locks a mutex even if it is poisoned. Guards lock as they drop, where a second panic aborts.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
