//! A first-in first-out semaphore with deadlines. No caller overtakes one that is still waiting.

use std::{
    collections::VecDeque,
    io,
    path::Path,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
    time::Instant,
};

use crate::{Error, Phase, Result};

/// Ignores poison: nothing in this crate leaves shared state half-changed across a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(crate) struct Semaphore {
    /// What the semaphore protects, as error messages name it.
    what: &'static str,
    capacity: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    holders: Vec<ThreadId>,
    waiters: VecDeque<ThreadId>,
}

/// A permit counts against the thread that took it, whichever thread drops it.
#[derive(Debug)]
pub(crate) struct Permit {
    semaphore: Arc<Semaphore>,
    taker: ThreadId,
}

impl Semaphore {
    pub(crate) fn new(what: &'static str, capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            what,
            capacity,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn acquire(self: &Arc<Self>, path: &Path, deadline: Instant) -> Result<Permit> {
        let me = thread::current().id();
        let mut state = lock(&self.state);
        if state.holders.iter().filter(|&&holder| holder == me).count() == self.capacity {
            let what = self.what;
            let cause = format!("this thread already holds {what}; do not nest the calls");
            return Err(Phase::Lock.error(path, io::Error::new(io::ErrorKind::Deadlock, cause)));
        }
        state.waiters.push_back(me);
        let timeout = deadline.saturating_duration_since(Instant::now());
        let (mut state, wait) = (self.changed)
            .wait_timeout_while(state, timeout, |state| {
                state.holders.len() == self.capacity || state.waiters.front() != Some(&me)
            })
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(place) = state.waiters.iter().position(|&waiter| waiter == me) {
            state.waiters.remove(place);
        }
        if !wait.timed_out() {
            state.holders.push(me);
        }
        self.wake(&state);
        if wait.timed_out() {
            return Err(self.contended(path));
        }
        Ok(Permit {
            semaphore: Arc::clone(self),
            taker: me,
        })
    }

    pub(crate) fn contended(&self, path: &Path) -> Error {
        let what = self.what;
        let cause = format!("{what} stayed in use; try again or raise disk_guard_deadline_ms");
        Phase::LockContended.error(path, io::Error::new(io::ErrorKind::TimedOut, cause))
    }

    fn wake(&self, state: &State) {
        if state.holders.len() < self.capacity && !state.waiters.is_empty() {
            self.changed.notify_all();
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = lock(&self.semaphore.state);
        if let Some(place) = state.holders.iter().position(|&id| id == self.taker) {
            state.holders.swap_remove(place);
        }
        self.semaphore.wake(&state);
    }
}

#[cfg(test)]
impl Semaphore {
    pub(crate) fn waiting(&self) -> usize {
        lock(&self.state).waiters.len()
    }
}
