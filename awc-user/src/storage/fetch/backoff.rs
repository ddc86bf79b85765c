//! Pauses between attempts: doubling, capped, and scattered so that readers do not return together.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

const FIRST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_secs(2);

pub(crate) struct Backoff(Duration);

impl Backoff {
    pub(crate) fn new() -> Self {
        Self(FIRST)
    }

    pub(crate) async fn pause(&mut self) {
        let [random, ..] = RandomState::new().hash_one(()).to_le_bytes();
        let pause = self.0 * (256 + u32::from(random)) / 512;
        self.0 = LONGEST.min(self.0 * 2);
        tokio::time::sleep(pause).await;
    }
}
