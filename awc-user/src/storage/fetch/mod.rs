//! Bounds on reads from the store: how many, how large and how fast, and one at a time for each object.

mod backoff;
mod flights;
mod limiter;
mod pace;
mod queue;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use backoff::Backoff;
pub(crate) use flights::Flights;
pub(crate) use limiter::{Counters, Limiter, Permit};
pub(crate) use settings::{Limit, Refusal, Settings};

/// Ignores poison: guards take these locks as they drop, where a second panic would abort.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
