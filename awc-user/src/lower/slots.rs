//! Bounds the memory of one tenant's requests, without making warm ones wait for cold ones.
//!
//! A request in progress can hold a reply's worth of bytes, so it needs a slot. When reads from a
//! slow store hold them all, a newcomer gets a short try in a spare slot. If that is not enough, it
//! drops what it has and queues, at the cost of a few hundred bytes.

use std::{pin::pin, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

const SLOTS: usize = 256;
const SPARE_SLOTS: usize = 64;
const SHORT_TRY: Duration = Duration::from_millis(50);

pub(super) struct Slots {
    regular: Semaphore,
    spare: Semaphore,
}

impl Slots {
    pub(super) fn new() -> Self {
        Self {
            regular: Semaphore::new(SLOTS),
            spare: Semaphore::new(SPARE_SLOTS),
        }
    }

    /// `work` may be cancelled once and started again.
    pub(super) async fn run<F: Future>(&self, work: impl Fn() -> F) -> F::Output {
        // Boxed, so that a queued request has no room set aside for its work.
        let work = || Box::pin(work());
        let mut turn = pin!(self.regular.acquire());
        let short_try = async {
            let _spare = self.spare.acquire().await;
            timeout(SHORT_TRY, work()).await
        };
        let _slot = tokio::select! {
            biased;
            slot = &mut turn => slot,
            Ok(output) = short_try => return output,
        };
        work().await
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, sync::Arc};

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stuck_requests_hold_bounded_memory_and_let_quick_ones_by() {
        let (slots, held) = (Arc::new(Slots::new()), Arc::new(()));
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
    }
}
