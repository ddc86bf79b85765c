//! Read-ahead: when misses follow one another in the packs, what comes next is fetched in whole
//! segments, so that one request serves many blocks and arrives before they are wanted. The very next
//! block is also decompressed, while the reader is busy with this one.
//!
//! All of it stays unverified and in memory. Only a block that is then read gets hashed and cached, so
//! a wrong guess evicts nothing. A request is a prefetch to the limiter and to the ladder.

mod runs;
mod segment;
mod shelf;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::timeout;
use zstd::zstd_safe::{find_frame_compressed_size, get_frame_content_size};

use self::{
    runs::{Runs, Step},
    segment::{Filling, SEGMENT_BYTES, Segment, covering, gather},
    shelf::{Item, Shelf},
};
use crate::{
    storage::{
        cache::{Fetched, TenantCache},
        store::TenantStore,
    },
    tenant::TenantId,
};
use awc_snapshot::{BlockRef, Buffer, PACK_BYTES, PackId};

const SEGMENTS_IN_A_PACK: u64 = PACK_BYTES as u64 / SEGMENT_BYTES;
const SEGMENTS_IN_A_REQUEST: u64 = 4;
/// Enough for the metadata of 100,000 files.
const EXPECTED_SEGMENTS: u64 = 8;
/// One run's window is at most this part of the budget, so that several fit.
const WINDOWS: u64 = 4;
/// A smaller block, or a larger frame, takes too little time to decompress for a head start to pay.
const WORTH_DECODING_BYTES: u64 = SEGMENT_BYTES / 2;

/// The host's read-ahead.
pub(super) struct Ahead {
    window: u64,
    deadline: Duration,
    /// Held while segments are asked for, so that none is asked for twice.
    runs: Mutex<HashMap<TenantId, Runs<PackId>>>,
    shelf: Arc<Shelf>,
}

impl Ahead {
    pub(super) fn new(max_bytes: u64, deadline: Duration) -> Self {
        let capacity = max_bytes / SEGMENT_BYTES;
        Self {
            window: capacity.div_ceil(WINDOWS),
            deadline,
            runs: Mutex::default(),
            shelf: Arc::new(Shelf::new(capacity)),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.shelf.len() * SEGMENT_BYTES
    }

    /// Notes a miss and fetches ahead of it. Gives the block if that had been fetched ahead.
    pub(super) async fn block(
        &self,
        store: &TenantStore,
        cache: &TenantCache,
        block: &BlockRef,
    ) -> Option<Fetched> {
        let (upload, place) = place(block);
        let take = |item| self.shelf.take(&(cache.tenant_id().clone(), upload, item));
        let decoded = Item::decoded(place.start).map(take);
        let segments = self.advance(store, cache, block)?;
        if let [Some(bytes), Some(frame)] = decoded
            && !bytes.wait().await.is_empty()
        {
            return Some(Fetched::new(bytes.wait().await.clone(), frame.wait().await));
        }
        let frame = gather(&segments, &place).await;
        // The request failed, which says nothing against the block.
        if frame.len() as u64 != place.end - place.start {
            return None;
        }
        Some(Fetched::new(block.decompress_unverified(&frame)?, &frame))
    }

    /// Fetches the first few segments that hold these blocks, which are likely to be read soon.
    pub(super) fn expect(&self, store: &TenantStore, cache: &TenantCache, blocks: &[BlockRef]) {
        let segments = |(upload, frame)| covering(&frame).map(move |number| (upload, number));
        let mut wanted = Vec::from_iter(blocks.iter().map(place).flat_map(segments));
        wanted.dedup();
        let most = self.window.min(EXPECTED_SEGMENTS);
        let _runs = self.runs.lock();
        self.request(
            store,
            cache,
            wanted.into_iter().zip(0..most).map(|(one, _)| one),
        );
    }

    /// Moves the window on, and gives the segments that hold the block if all are there or coming.
    fn advance(
        &self,
        store: &TenantStore,
        cache: &TenantCache,
        block: &BlockRef,
    ) -> Option<Vec<Segment>> {
        let (tenant, (upload, frame), mut runs) =
            (cache.tenant_id(), place(block), self.runs.lock());
        let holding = self.shelf.holding(tenant, upload, &frame);
        let is_ready = |held: &Vec<Segment>| held.iter().all(|segment| segment.initialized());
        let is_late = !holding.as_ref().is_some_and(is_ready);
        let runs = runs.entry(tenant.clone()).or_default();
        let Step {
            passed,
            wanted,
            last_end,
        } = runs.miss(upload, &frame, is_late, self.window);
        let unused = last_end.into_iter().flat_map(Item::decoded);
        for item in passed.map(Item::Segment).chain(unused) {
            self.shelf.take(&(tenant.clone(), upload, item));
        }
        self.request(store, cache, wanted.map(|number| (upload, number)));
        let is_worth_it = (frame.end - frame.start..block.size()).contains(&WORTH_DECODING_BYTES);
        if is_worth_it && last_end.is_some_and(|end| end <= frame.start) {
            self.decode(tenant, upload, frame.end);
        }
        holding
    }

    /// Asks for those of `wanted` that are missing, neighbours together, until the limiter refuses.
    fn request(
        &self,
        store: &TenantStore,
        cache: &TenantCache,
        wanted: impl Iterator<Item = (PackId, u64)>,
    ) {
        let key =
            |&(upload, number): &_| (cache.tenant_id().clone(), upload, Item::Segment(number));
        let missing = Vec::from_iter(wanted.filter(|one| self.shelf.get(&key(one)).is_none()));
        let follows = |&(upload, number): &(PackId, u64), next: &(PackId, u64)| {
            *next == (upload, number + 1) && !next.1.is_multiple_of(SEGMENTS_IN_A_REQUEST)
        };
        for group in missing.chunk_by(follows) {
            let ((upload, first), bytes) = (group[0], group.len() as u64 * SEGMENT_BYTES);
            let pack = (first / SEGMENTS_IN_A_PACK).try_into();
            let (Ok(pack), Ok(permit)) = (pack, cache.speculative_permit(bytes)) else {
                return;
            };
            let mut filling =
                Filling::new(group.iter().map(|one| self.shelf.add(key(one))).collect());
            let (store, deadline) = (store.clone(), self.deadline);
            tokio::spawn(async move {
                let start = first % SEGMENTS_IN_A_PACK * SEGMENT_BYTES;
                let take = |bytes: &[u8]| filling.push(bytes);
                let read = store.stream_pack(upload.sibling(pack), start..start + bytes, take);
                // A reader that finds its bytes missing asks the store itself, and learns why.
                drop((timeout(deadline, read).await, permit));
            });
        }
    }

    /// Starts decompressing whatever frame begins at `start`.
    fn decode(&self, tenant: &TenantId, upload: PackId, start: u64) {
        let place = start..start + WORTH_DECODING_BYTES;
        let Some(segments) = self.shelf.holding(tenant, upload, &place) else {
            return;
        };
        let add = |item| self.shelf.add((tenant.clone(), upload, item));
        let [decoded, source] = Item::decoded(start).map(add);
        tokio::spawn(async move {
            let bytes = gather(&segments, &place).await;
            let (block, frame) = decode_first(&bytes).unwrap_or_default();
            // Nothing else sets them.
            drop((source.set(frame), decoded.set(block)));
        });
    }
}

/// What the first frame in `bytes` holds, and that frame.
fn decode_first(bytes: &Bytes) -> Option<(Bytes, Bytes)> {
    let frame = bytes.slice(..find_frame_compressed_size(bytes).ok()?);
    let size = usize::try_from(get_frame_content_size(&frame).ok()??).ok()?;
    let block = Buffer::decompress(&frame, size.min(segment::LENGTH)).ok()?;
    Some((block, frame))
}

/// The block's upload, and where its frame would lie if the packs were full and lay end to end.
fn place(block: &BlockRef) -> (PackId, Range<u64>) {
    let start = u64::from(block.pack().number()) * PACK_BYTES as u64;
    let frame = start + block.range().start..start + block.range().end;
    (block.pack().sibling(0), frame)
}
