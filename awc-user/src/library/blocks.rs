//! A tenant's blocks as mounts read them: through the cache, and so under the fetch limiter.

use std::ops::Range;

use bytes::Bytes;

use crate::{
    cache::{self, FetchError, Object, TenantCache},
    quota::limits,
    snapshot::{BlockKind, BlockRef, BlockSource, Error},
    store::{StoreError, TenantStore},
};

#[derive(Clone)]
pub(crate) struct Blocks {
    pub(super) store: TenantStore,
    pub(super) cache: TenantCache,
}

impl Blocks {
    /// Waits until the block is on disk. It gives way to reads, and to pressure.
    pub(super) async fn warm(&self, block: &BlockRef, kind: BlockKind) -> Result<(), cache::Error> {
        let object = object(block, kind);
        self.cache
            .warm(&object, || self.fetch(block))
            .await
            .inspect_err(count_deadline)
    }

    async fn read(
        &self,
        block: &BlockRef,
        object: Object,
        range: Range<u32>,
    ) -> Result<Bytes, Error> {
        let read = self.cache.read(&object, range, || self.fetch(block)).await;
        Ok(read.inspect_err(count_deadline)?)
    }

    async fn fetch(&self, block: &BlockRef) -> Result<Bytes, FetchError> {
        block.fetch(&self.store).await.map_err(|error| match error {
            _ if error.is_transient() => FetchError::Transient(error.to_string()),
            Error::Store(StoreError::Damaged { .. }) => FetchError::Corrupt(error.to_string()),
            _ => FetchError::Permanent(error.to_string()),
        })
    }
}

impl BlockSource for Blocks {
    async fn block(&self, block: &BlockRef, kind: BlockKind) -> Result<Bytes, Error> {
        let object = object(block, kind);
        self.read(block, object, object.whole()).await
    }

    async fn content(&self, block: &BlockRef, range: Range<u32>) -> Result<Bytes, Error> {
        self.read(block, object(block, BlockKind::Content), range)
            .await
    }
}

fn count_deadline(error: &cache::Error) {
    if matches!(error, cache::Error::Deadline { .. }) {
        limits::FETCH_DEADLINE.count();
    }
}

pub(super) fn object(block: &BlockRef, kind: BlockKind) -> Object {
    Object {
        hash: block.hash(),
        size: block.size().try_into().unwrap_or(u32::MAX),
        kind: match kind {
            BlockKind::Metadata => cache::Kind::Metadata,
            BlockKind::Content => cache::Kind::Content,
        },
    }
}

impl From<cache::Error> for Error {
    fn from(error: cache::Error) -> Self {
        Self::Source(Box::new(error))
    }
}
