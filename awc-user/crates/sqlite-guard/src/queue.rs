//! A first-in first-out semaphore with deadlines. No caller overtakes one that is still waiting.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Instant;

use crate::{Error, Phase, Result};

/// Locks through poison: nothing in this crate leaves shared state half-changed across a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(crate) struct Queue {
    /// What is queued for, in the words of an error.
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

/// One place. It counts against the thread that took it, wherever it is dropped.
#[derive(Debug)]
pub(crate) struct Turn {
    queue: Arc<Queue>,
    taker: ThreadId,
}

impl Queue {
    pub(crate) fn new(what: &'static str, capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            what,
            capacity,
            state: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    pub(crate) fn enter(self: &Arc<Self>, path: &Path, deadline: Instant) -> Result<Turn> {
        let me = thread::current().id();
        let mut state = lock(&self.state);
        if state.holders.iter().filter(|&&holder| holder == me).count() == self.capacity {
            let cause = format!(
                "this thread already holds {}; do not nest the calls",
                self.what
            );
            return Err(Phase::Lock.error(path, io::Error::new(io::ErrorKind::Deadlock, cause)));
        }
        state.waiters.push_back(me);
        let patience = deadline.saturating_duration_since(Instant::now());
        let (mut state, wait) = (self.changed)
            .wait_timeout_while(state, patience, |state| {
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
        Ok(Turn {
            queue: Arc::clone(self),
            taker: me,
        })
    }

    pub(crate) fn contended(&self, path: &Path) -> Error {
        let cause = format!(
            "{} stayed in use; try again or raise disk_guard_deadline_ms",
            self.what
        );
        Phase::LockContended.error(path, io::Error::new(io::ErrorKind::TimedOut, cause))
    }

    fn wake(&self, state: &State) {
        if state.holders.len() < self.capacity && !state.waiters.is_empty() {
            self.changed.notify_all();
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = lock(&self.queue.state);
        if let Some(place) = state
            .holders
            .iter()
            .position(|&holder| holder == self.taker)
        {
            state.holders.swap_remove(place);
        }
        self.queue.wake(&state);
    }
}

#[cfg(test)]
impl Queue {
    pub(crate) fn waiting(&self) -> usize {
        lock(&self.state).waiters.len()
    }
}
