//! Learned prefetch: the blocks that a snapshot's workspaces read are kept beside it in the store, and
//! the next mount, on any host, fetches them in that order. A profile is only ever a hint.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::{TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Blocks, Error, Repository};
use crate::storage::cache;
use awc_snapshot::{BlockKind, BlockRef, Profile, Snapshot, SnapshotId};

const SAVE_EVERY: Duration = Duration::from_secs(30);
/// A replay fills at most this part of the cache, or its end would evict its beginning.
const CACHE_DIVISOR: u64 = 4;

/// What has been read through one opening of a snapshot.
#[derive(Default)]
pub(super) struct Trail {
    steps: Arc<Mutex<Steps>>,
    /// Its receivers learn that the snapshot has been closed.
    open: watch::Sender<()>,
}

#[derive(Default)]
struct Steps {
    read: Profile,
    seen: HashSet<BlockRef>,
    /// The root page came from the store. So no cache, not even the kernel's, hides a read.
    is_cold: bool,
}

impl Trail {
    pub(super) fn read(&self, block: &BlockRef, kind: BlockKind) {
        let mut steps = self.steps.lock();
        if !steps.read.is_full() && steps.seen.insert(*block) {
            steps.read.push(*block, kind);
        }
    }

    pub(super) fn is_cold(&self) -> bool {
        self.steps.lock().is_cold
    }

    pub(super) fn fetched(&self, block: &BlockRef) {
        let mut steps = self.steps.lock();
        let is_root = steps.read.blocks().next().map(|(root, _)| root) == Some(block);
        steps.is_cold |= is_root;
    }
}

impl Steps {
    /// The profile that should follow `old`. What a whole record does not confirm is forgotten by
    /// halves, so one odd job neither spoils a profile for good nor wipes it out.
    fn revise(&self, old: &Profile) -> Option<Profile> {
        let unread = Vec::from_iter(old.blocks().filter(|(block, _)| !self.seen.contains(block)));
        let kept = if self.is_cold {
            unread.len() / 2
        } else {
            unread.len()
        };
        let mut new = self.read.clone();
        for &(block, kind) in &unread[..kept] {
            new.push(*block, kind);
        }
        let [before, after] = [old, &new].map(|one| HashSet::<_>::from_iter(one.blocks()));
        (before != after).then_some(new)
    }
}

impl Repository {
    /// Replays the snapshot's profile, and keeps that up to date until the snapshot is dropped.
    pub(crate) fn learn(
        self: &Arc<Self>,
        snapshot: &Snapshot<Blocks>,
    ) -> impl Future<Output = ()> + use<> {
        let (repository, id) = (self.clone(), snapshot.id());
        let trail = &snapshot.source().trail;
        let (steps, mut open) = (trail.steps.clone(), trail.open.subscribe());
        let (blocks, settings) = (snapshot.source().without_trail(), &self.settings);
        let is_on = settings.learned_prefetch;
        let room = settings.cache.max_bytes / CACHE_DIVISOR;
        let at_once = settings.fetch.max_prefetch_fetches.max(1) as usize;
        async move {
            // A fork of a mounted snapshot is dropped at once, and shares the first one's trail.
            if !is_on || open.has_changed().is_err() {
                return;
            }
            let old = match repository.profile(&blocks, id).await {
                Ok(old) => old,
                Err(error) => return tracing::debug!(%error, "cannot read a prefetch profile"),
            };
            let mut saved = None;
            let mut save = async || {
                let new = steps.lock().revise(&old);
                if let Some(new) = new.filter(|new| saved.as_ref() != Some(new)) {
                    match keep(&repository, &blocks, id, &new).await {
                        Ok(()) => saved = Some(new),
                        Err(error) => tracing::debug!(%error, "cannot save a prefetch profile"),
                    }
                }
            };
            tokio::select! {
                _ = open.changed() => {}
                () = replay(&blocks, &old, room, at_once) => {}
            }
            while tokio::time::timeout(SAVE_EVERY, open.changed())
                .await
                .is_err()
            {
                save().await;
            }
            save().await;
        }
    }

    /// A damaged one is as good as none, and gets replaced.
    async fn profile(&self, blocks: &Blocks, id: SnapshotId) -> Result<Profile, Error> {
        let remote = self.remote(blocks.cache.tenant_id()).await?;
        let record = remote.read(None, || remote.store.profile(id)).await?;
        Ok(Profile::decode(record.as_deref(), id)?)
    }
}

/// It ends at the first failure, such as a level that forbids prefetch.
async fn replay(source: &Blocks, profile: &Profile, mut room: u64, at_once: usize) {
    let fits = |(block, _): &(&BlockRef, _)| {
        room.checked_sub(block.size())
            .map(|left| room = left)
            .is_some()
    };
    let blocks = Vec::from_iter(
        profile
            .blocks()
            .take_while(fits)
            .map(|(block, kind)| Ok((*block, kind))),
    );
    let replayed = stream::iter(blocks)
        .try_for_each_concurrent(at_once, |(block, kind)| async move {
            source.replay(&block, kind).await
        })
        .await;
    if let Err(error) = replayed {
        tracing::debug!(%error, "stopped a learned prefetch");
    }
}

/// Like any write to the store, it passes the tenant's quota and a local store's reserve.
async fn keep(
    repository: &Repository,
    blocks: &Blocks,
    id: SnapshotId,
    profile: &Profile,
) -> Result<(), Error> {
    let (tenant, record) = (blocks.cache.tenant_id(), profile.encode());
    let (remote, bytes) = (repository.remote(tenant).await?, record.len() as u64);
    let reserve = repository.store_reserve.clone();
    let promise = cache::unblock(move || reserve.map(|reserve| reserve.promise(bytes)));
    let _promise = promise.await.transpose()?;
    let quota = repository.settings.quotas.max_store_bytes(tenant);
    let mut claim = repository.usage.claim(&remote, quota).await?;
    claim.grow(bytes)?;
    remote.store.put_profile(id, record).await?;
    claim.keep();
    Ok(())
}
