//! Timeouts on lack of progress, for streams that may take any time while they keep moving.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::{Sleep, sleep};

use crate::quota::{Class, Refusal, limits};

pub(super) fn too_slow(limit: Duration) -> Refusal {
    limits::READ_TIMEOUT.refuse(Class::TooSlow, limit, limit)
}

/// Fails a poll that has been pending for longer than a limit.
pub(super) struct ProgressTimer {
    limit: Duration,
    timer: Option<Pin<Box<Sleep>>>,
}

impl ProgressTimer {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    /// Passes on what was polled, or fails with the limit.
    pub(super) fn watch<T>(
        &mut self,
        context: &mut Context<'_>,
        polled: Poll<T>,
    ) -> Poll<Result<T, Duration>> {
        if polled.is_ready() {
            self.timer = None;
            return polled.map(Ok);
        }
        let start = || Box::pin(sleep(self.limit));
        let timer = self.timer.get_or_insert_with(start);
        timer.as_mut().poll(context).map(|()| Err(self.limit))
    }
}
