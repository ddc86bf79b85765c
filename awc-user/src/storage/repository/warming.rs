//! Prefetch and pins: bringing a snapshot, or part of one, into the cache ahead of its readers.

use futures_util::{TryFutureExt, TryStreamExt, stream};

use super::{Blocks, Error, Repository, blocks::object};
use crate::{
    disks::pressure::Level,
    quota::limits,
    storage::{
        cache::{self, Usage},
        fetch::Limit,
    },
    tenant::TenantId,
};
use awc_snapshot::{BlockKind, BlockRef, Snapshot, SnapshotId};

const FETCHES_AT_ONCE: usize = 4;

/// A snapshot by name or id, or only what lies at a path in it.
pub(crate) struct Part {
    pub snapshot: String,
    pub path: Option<String>,
}

impl Part {
    /// As it was typed, so that unpinning needs no store, and works after the name has moved.
    pub(crate) fn pin_name(&self) -> String {
        match &self.path {
            Some(path) => format!("{}:{path}", self.snapshot),
            None => self.snapshot.clone(),
        }
    }
}

impl Repository {
    pub(crate) async fn prefetch(
        &self,
        tenant: &TenantId,
        part: Part,
        progress: impl Fn(u64) + Send + 'static,
    ) -> Result<(SnapshotId, Usage), Error> {
        let slot = self.downloads.take(tenant).await?;
        let snapshot = self.open(tenant, &part.snapshot).await?;
        let value = self.settings.cache.max_bytes;
        slot.run(move |halt| {
            let blocks = halt.wait(list(&snapshot, part.path.as_deref()))??;
            let size = size(&blocks);
            // Its end would evict its beginning.
            if size.bytes > value {
                let (key, observed) = ("cache.max_bytes", size.bytes);
                return Err(cache::Error::NoRoom(Limit {
                    key,
                    value,
                    observed,
                })
                .into());
            }
            halt.wait(warm(snapshot.source(), &blocks, progress))??;
            Ok((snapshot.id(), size))
        })
        .await
        .map_err(|error| self.with_threshold(error))
    }

    /// Pins, and then fetches. If that fails, a pin that is new is taken away again.
    pub(crate) async fn pin(
        &self,
        tenant: &TenantId,
        part: Part,
    ) -> Result<(SnapshotId, Usage), Error> {
        let slot = self.downloads.take(tenant).await?;
        let snapshot = self.open(tenant, &part.snapshot).await?;
        slot.run(move |halt| {
            let (source, name) = (snapshot.source(), part.pin_name());
            let blocks = halt.wait(list(&snapshot, part.path.as_deref()))??;
            let objects: Vec<_> = blocks
                .iter()
                .map(|(block, kind)| object(block, *kind))
                .collect();
            let runtime = tokio::runtime::Handle::current();
            let is_new = runtime.block_on(source.cache.pin(&name, &objects))?;
            let warmed = halt.wait(warm(source, &blocks, drop)).flatten();
            if warmed.is_err() && is_new {
                runtime.block_on(source.cache.unpin(&name))?;
            }
            warmed.map(|()| (snapshot.id(), size(&blocks)))
        })
        .await
        .map_err(|error| self.with_threshold(error))
    }

    pub(crate) async fn unpin(&self, tenant: &TenantId, name: &str) -> Result<(), Error> {
        match self.cache().await?.tenant(tenant).unpin(name).await? {
            true => Ok(()),
            false => Err(Error::NoSuchPin(name.into())),
        }
    }

    /// The cache knows only levels. A refusal names the limit behind one.
    fn with_threshold(&self, error: Error) -> Error {
        let report = self.report.borrow();
        let volume = report.volumes.iter().find(|volume| volume.holds_state);
        let (Error::Cache(cache::Error::Pressure { level, from }), Some(volume)) = (&error, volume)
        else {
            return error;
        };
        let threshold = if *from == Level::Emergency {
            limits::LEVEL_5
        } else {
            limits::LEVEL_2
        };
        Error::Pressure {
            level: *level,
            limit: Limit {
                key: threshold.key,
                value: volume.thresholds.bytes[from.number() - 1],
                observed: volume.space.free_bytes,
            },
        }
    }
}

/// All the snapshot's metadata, and the content at or beneath `path`.
async fn list(
    snapshot: &Snapshot<Blocks>,
    path: Option<&str>,
) -> Result<Vec<(BlockRef, BlockKind)>, Error> {
    let mut blocks = snapshot.blocks().await?;
    if let Some(path) = path {
        let top = snapshot.find(path.as_bytes()).await?;
        let top = top.ok_or_else(|| Error::NoSuchPath(path.into()))?;
        blocks.retain(|(_, kind)| *kind == BlockKind::Metadata);
        let content = snapshot.content_blocks(top).await?;
        blocks.extend(content.into_iter().map(|block| (block, BlockKind::Content)));
    }
    Ok(blocks)
}

fn size(blocks: &[(BlockRef, BlockKind)]) -> Usage {
    Usage {
        objects: blocks.len() as u64,
        bytes: blocks.iter().map(|(block, _)| block.size()).sum(),
    }
}

async fn warm(
    source: &Blocks,
    blocks: &[(BlockRef, BlockKind)],
    progress: impl Fn(u64),
) -> Result<(), Error> {
    let each = stream::iter(blocks.iter().map(Ok));
    Ok(each
        .try_for_each_concurrent(FETCHES_AT_ONCE, |(block, kind)| {
            source
                .warm(block, *kind)
                .inspect_ok(|()| progress(block.size()))
        })
        .await?)
}
