//! A tenant's blocks as mounts read them: through the cache, and so under the fetch limiter.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use awc_snapshot::{BlockKind, BlockRef, BlockSource, Error, FormatError, Snapshot};
use bytes::Bytes;

use super::{learned_prefetch::AccessLog, read_ahead::ReadAhead};
use crate::{
    quota::limits,
    storage::{
        cache::{self, FetchError, Fetched, Object, TenantCache},
        store::{self, TenantStore},
    },
};

#[derive(Clone)]
pub(crate) struct Blocks {
    pub(super) store: TenantStore,
    pub(super) cache: TenantCache,
    pub(super) read_ahead: Arc<ReadAhead>,
    pub(super) access_log: Arc<AccessLog>,
}

impl Blocks {
    /// A clone whose reads are not recorded, and which does not count as keeping the snapshot open.
    pub(super) fn without_access_log(&self) -> Self {
        Self {
            access_log: Arc::default(),
            ..self.clone()
        }
    }

    /// Like [`Self::warm`], but without read-ahead, for the scattered blocks of a learned profile.
    pub(super) async fn replay(
        &self,
        block: &BlockRef,
        kind: BlockKind,
    ) -> Result<(), cache::Error> {
        let object = object(block, kind);
        let fetch = || self.fetch_directly(block);
        self.cache.warm(&object, fetch).await
    }

    /// Fetches the block into the cache's files, yielding to reads and to disk pressure.
    pub(super) async fn warm(&self, block: &BlockRef, kind: BlockKind) -> Result<(), cache::Error> {
        let (object, is_retry) = (object(block, kind), AtomicBool::new(false));
        let warmed = self.cache.warm(&object, || self.fetch(block, &is_retry));
        warmed.await.inspect_err(count_deadline)
    }

    async fn read(
        &self,
        block: &BlockRef,
        kind: BlockKind,
        range: Option<Range<u32>>,
    ) -> Result<Bytes, Error> {
        self.access_log.record_read(block, kind);
        let object = object(block, kind);
        let range = range.unwrap_or(object.whole());
        let is_retry = AtomicBool::new(false);
        let fetch = || self.fetch(block, &is_retry);
        let read = self.cache.read(&object, range, fetch).await;
        Ok(read.inspect_err(count_deadline)?)
    }

    /// A retry bypasses the read-ahead, because the bytes that it holds may be the damaged ones.
    async fn fetch(&self, block: &BlockRef, is_retry: &AtomicBool) -> Result<Fetched, FetchError> {
        // Decoding a block takes milliseconds, which a connection's reader must not spend.
        tokio::task::yield_now().await;
        if is_retry.swap(true, Relaxed) {
            return self.fetch_directly(block).await;
        }
        self.access_log.record_fetch(block);
        match self.read_ahead.block(self, block).await {
            Some(fetched) => Ok(fetched),
            None => self.fetch_directly(block).await,
        }
    }

    async fn fetch_directly(&self, block: &BlockRef) -> Result<Fetched, FetchError> {
        let fetch = async {
            let frame = self.store.read_pack(block.pack(), block.range()).await?;
            Ok::<_, Error>(Fetched::new(block.decode(&frame)?, &frame))
        };
        fetch.await.map_err(|error| match error {
            _ if store::is_transient(&error) => FetchError::Transient(error.to_string()),
            Error::Format(FormatError::Damaged { .. }) => FetchError::Corrupt(error.to_string()),
            _ => FetchError::Permanent(error.to_string()),
        })
    }

    /// On a cold mount, starts fetching the metadata, so that it arrives while the lease is taken.
    pub(crate) async fn fetch_metadata_ahead(snapshot: &Snapshot<Self>) -> Result<(), Error> {
        let (pages, blocks) = (snapshot.top_pages().await?, snapshot.source());
        if blocks.access_log.is_cold() {
            blocks.read_ahead.prefetch(blocks, &pages);
        }
        Ok(())
    }
}

impl BlockSource for Blocks {
    async fn block(&self, block: &BlockRef, kind: BlockKind) -> Result<Bytes, Error> {
        self.read(block, kind, None).await
    }

    async fn content(&self, block: &BlockRef, range: Range<u32>) -> Result<Bytes, Error> {
        self.read(block, BlockKind::Content, Some(range)).await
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
