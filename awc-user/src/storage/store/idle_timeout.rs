//! A time limit on a series of requests, which restarts at every answer. A store that is down is
//! given up on soon, and a store that is only slow gets as long as the series needs.

use std::{cell::Cell, pin::pin, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::StoreError;

tokio::task_local! {
    static LAST_ANSWER: Cell<Instant>;
}

/// Restarts the time limit of the enclosing [`with_idle_timeout`], if there is one.
pub(super) fn note_answer() {
    // The error only says that the caller set no such limit.
    let _ = LAST_ANSWER.try_with(|last| last.set(Instant::now()));
}

/// Runs `requests`, and cancels them once none has succeeded for `idle_timeout`.
pub(crate) async fn with_idle_timeout<T>(
    idle_timeout: Duration,
    requests: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let limited = async {
        let mut requests = pin!(requests);
        loop {
            let since = LAST_ANSWER.with(Cell::get);
            if let Ok(outcome) = timeout_at(since + idle_timeout, &mut requests).await {
                return outcome;
            }
            if LAST_ANSWER.with(Cell::get) == since {
                return Err(StoreError::TimedOut {
                    deadline: idle_timeout,
                    last: "the request was still running".into(),
                });
            }
        }
    };
    LAST_ANSWER.scope(Cell::new(Instant::now()), limited).await
}
