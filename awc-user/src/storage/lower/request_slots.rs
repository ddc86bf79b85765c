//! Bounds the memory of a connection's requests, without making cached reads wait for slow ones.
//!
//! A request in progress can hold a whole reply, so it needs a slot. When reads from a slow store
//! hold every slot, a new request gets a short try in a spare slot. If the try times out, the
//! request drops its buffers and waits for a slot or a later try, which costs a few hundred bytes.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

const SLOTS: usize = 256;
const SPARE_SLOTS: usize = 64;
const SHORT_TRY: Duration = Duration::from_millis(50);
const MIN_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_PER_WAITER: Duration = Duration::from_millis(10);

pub(super) struct RequestSlots {
    regular: Semaphore,
    spare: Semaphore,
    /// Each request that pauses between tries holds a clone, so the strong count counts them.
    waiting: Arc<()>,
}

impl RequestSlots {
    pub(super) fn new() -> Self {
        Self {
            regular: Semaphore::new(SLOTS),
            spare: Semaphore::new(SPARE_SLOTS),
            waiting: Arc::default(),
        }
    }

    /// `work` may be cancelled and started again.
    pub(super) async fn run<F: Future>(&self, work: impl Fn() -> F) -> F::Output {
        // Boxed, so that a queued request has no room set aside for its work.
        let work = || Box::pin(work());
        let short_tries = async {
            loop {
                let spare = self.spare.acquire().await;
                if let Ok(output) = timeout(SHORT_TRY, work()).await {
                    break output;
                }
                drop(spare);
                // A cached read can time out on a busy disk, so it tries again. The pause grows
                // with the number of waiters, to keep the spare slots free for new requests.
                let waiting = Arc::clone(&self.waiting);
                let waiters = u32::try_from(Arc::strong_count(&waiting)).unwrap_or(u32::MAX);
                sleep(MIN_PAUSE.max(PAUSE_PER_WAITER * waiters)).await;
            }
        };
        let _slot = tokio::select! {
            biased;
            slot = self.regular.acquire() => slot,
            output = short_tries => return output,
        };
        work().await
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::{Instant, sleep_until};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stuck_requests_hold_bounded_memory_and_let_quick_ones_by() {
        let (slots, held) = (Arc::new(RequestSlots::new()), Arc::new(()));
        for _ in 0..1000 {
            let (slots, held) = (slots.clone(), Arc::downgrade(&held));
            tokio::spawn(async move {
                let stuck = || async {
                    let _held = held.upgrade();
                    pending::<()>().await;
                };
                slots.run(stuck).await;
            });
        }
        sleep(SHORT_TRY / 2).await;
        assert_eq!(Arc::strong_count(&held) - 1, SLOTS + SPARE_SLOTS);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(Arc::strong_count(&held) - 1, SLOTS);

        let quick = slots.run(|| sleep(Duration::from_millis(5)));
        timeout(Duration::from_millis(10), quick).await.unwrap();

        let disk_is_free = Instant::now() + SHORT_TRY * 2;
        let unlucky = slots.run(|| sleep_until(disk_is_free));
        timeout(Duration::from_secs(10), unlucky).await.unwrap();
    }
}
