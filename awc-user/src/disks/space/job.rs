//! Work that callers share: one run at a time, whose latest result is kept. A run goes on when its
//! callers have left, and a run that hangs takes one thread however many callers come.

use std::{io, sync::Arc, thread};

use tokio::sync::{oneshot, watch};

pub(super) struct Job<T>(watch::Sender<State<T>>);

struct State<T> {
    is_running: bool,
    latest: Option<Arc<T>>,
}

impl<T> Default for Job<T> {
    fn default() -> Self {
        Self(watch::Sender::new(State {
            is_running: false,
            latest: None,
        }))
    }
}

impl<T: Send + Sync + 'static> Job<T> {
    pub(super) fn latest(&self) -> Option<Arc<T>> {
        self.0.borrow().latest.clone()
    }

    pub(super) fn is_running(&self) -> bool {
        self.0.borrow().is_running
    }

    /// Starts `work`, unless a run is under way.
    pub(super) fn start(&self, work: impl Future<Output = T> + Send + 'static) {
        let claim = |state: &mut State<T>| !std::mem::replace(&mut state.is_running, true);
        if self.0.send_if_modified(claim) {
            let state = self.0.clone();
            tokio::spawn(async move {
                // The inner task keeps a panic from leaving the job running for ever.
                let result = tokio::spawn(work).await.ok().map(Arc::new);
                state.send_modify(|state| {
                    state.is_running = false;
                    state.latest = result.or(state.latest.take());
                });
            });
        }
    }

    /// Runs `work` until there is a result that `is_wanted` accepts.
    pub(super) async fn until<F: Future<Output = T> + Send + 'static>(
        &self,
        is_wanted: impl Fn(&T) -> bool,
        work: impl Fn() -> F,
    ) {
        let mut changes = self.0.subscribe();
        while !self.latest().is_some_and(|latest| is_wanted(&latest)) {
            self.start(work());
            // This cannot fail, because `self` has the sender.
            drop(changes.wait_for(|state| !state.is_running).await);
        }
    }
}

/// Runs `work` on a new thread. A hung disk then uses up none of the runtime's blocking threads.
pub(super) async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (sender, result) = oneshot::channel();
    let thread = thread::Builder::new().name("space".into());
    thread.spawn(move || drop(sender.send(work())))?;
    result.await.map_err(io::Error::other)?
}
