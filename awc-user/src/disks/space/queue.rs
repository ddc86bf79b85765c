//! The tasks that the threads of one walk share. The newest task is taken first, so the walk goes
//! depth first, and few tasks wait at any time.

use parking_lot::{Condvar, Mutex};

pub(super) struct Queue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    tasks: Vec<T>,
    /// The number of threads that are working on a task, and so may add more.
    busy: usize,
}

impl<T> Queue<T> {
    pub(super) fn new(tasks: Vec<T>) -> Self {
        Self {
            state: Mutex::new(State { tasks, busy: 0 }),
            changed: Condvar::new(),
        }
    }

    /// Adds all of `tasks`, or none of them if more than `most` would then be waiting.
    pub(super) fn add(&self, tasks: Vec<T>, most: usize) -> bool {
        if tasks.is_empty() {
            return true;
        }
        let mut state = self.state.lock();
        let fits = state.tasks.len() + tasks.len() <= most;
        if fits {
            state.tasks.extend(tasks);
            self.changed.notify_all();
        }
        fits
    }

    /// Calls `work` with one task after another, until no thread has any left.
    pub(super) fn serve(&self, mut work: impl FnMut(T)) {
        while let Some((task, _busy)) = self.take() {
            work(task);
        }
    }

    fn take(&self) -> Option<(T, Busy<'_, T>)> {
        let mut state = self.state.lock();
        (self.changed).wait_while(&mut state, |state| state.tasks.is_empty() && state.busy > 0);
        let task = state.tasks.pop()?;
        state.busy += 1;
        Some((task, Busy(self)))
    }
}

struct Busy<'a, T>(&'a Queue<T>);

impl<T> Drop for Busy<'_, T> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.busy -= 1;
        if state.busy == 0 && state.tasks.is_empty() {
            self.0.changed.notify_all();
        }
    }
}
