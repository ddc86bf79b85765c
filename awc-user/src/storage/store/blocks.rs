//! Reads a snapshot's blocks straight from the store, with no cache and no fetch limiter.

use awc_snapshot::{BlockKind, BlockRef, BlockSource, Error};
use bytes::Bytes;

use super::TenantStore;

impl BlockSource for TenantStore {
    async fn block(&self, block: &BlockRef, _: BlockKind) -> Result<Bytes, Error> {
        let frame = self.retry(|| self.read_pack(block.pack(), block.range()));
        block.decode(&frame.await?)
    }
}
