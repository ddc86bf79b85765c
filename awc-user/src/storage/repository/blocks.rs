//! A tenant's blocks as mounts read them: through the cache, and so under the fetch limiter.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;

use super::{ahead::Ahead, learning::Trail};
use crate::{
    quota::limits,
    storage::{
        cache::{self, FetchError, Fetched, Object, TenantCache},
        store::{self, TenantStore},
    },
};
use awc_snapshot::{BlockKind, BlockRef, BlockSource, Error, FormatError, Snapshot};

#[derive(Clone)]
pub(crate) struct Blocks {
    pub(super) store: TenantStore,
    pub(super) cache: TenantCache,
    pub(super) ahead: Arc<Ahead>,
    pub(super) trail: Arc<Trail>,
}

impl Blocks {
    /// A clone whose reads are not the snapshot's, and which does not keep it open.
    pub(super) fn without_trail(&self) -> Self {
        Self {
            trail: Arc::default(),
            ..self.clone()
        }
    }

    /// Like [`Self::warm`], for a block that says nothing about its neighbours.
    pub(super) async fn replay(
        &self,
        block: &BlockRef,
        kind: BlockKind,
    ) -> Result<(), cache::Error> {
        (self
            .cache
            .warm(&object(block, kind), || self.fetch_alone(block)))
        .await
    }

    /// Waits until the block is on disk. It gives way to reads, and to pressure.
    pub(super) async fn warm(&self, block: &BlockRef, kind: BlockKind) -> Result<(), cache::Error> {
        let (object, is_retry) = (object(block, kind), AtomicBool::new(false));
        self.cache
            .warm(&object, || self.fetch(block, &is_retry))
            .await
            .inspect_err(count_deadline)
    }

    async fn read(
        &self,
        block: &BlockRef,
        kind: BlockKind,
        range: Option<Range<u32>>,
    ) -> Result<Bytes, Error> {
        self.trail.read(block, kind);
        let object = object(block, kind);
        let range = range.unwrap_or(object.whole());
        let is_retry = AtomicBool::new(false);
        let read = self
            .cache
            .read(&object, range, || self.fetch(block, &is_retry))
            .await;
        Ok(read.inspect_err(count_deadline)?)
    }

    /// A retry goes to the store, since it may be what was fetched ahead that is damaged.
    async fn fetch(&self, block: &BlockRef, is_retry: &AtomicBool) -> Result<Fetched, FetchError> {
        // Decoding a block takes milliseconds, which a connection's reader must not spend.
        tokio::task::yield_now().await;
        if is_retry.swap(true, Relaxed) {
            return self.fetch_alone(block).await;
        }
        self.trail.fetched(block);
        match self.ahead.block(&self.store, &self.cache, block).await {
            Some(fetched) => Ok(fetched),
            None => self.fetch_alone(block).await,
        }
    }

    async fn fetch_alone(&self, block: &BlockRef) -> Result<Fetched, FetchError> {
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
}

impl Blocks {
    /// On a cold mount, has the metadata arrive while the lease is being taken.
    pub(crate) async fn fetch_metadata_ahead(snapshot: &Snapshot<Self>) -> Result<(), Error> {
        let (pages, blocks) = (snapshot.top_pages().await?, snapshot.source());
        if blocks.trail.is_cold() {
            blocks.ahead.expect(&blocks.store, &blocks.cache, &pages);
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
