//! Read-ahead: when misses follow one another in the packs, what comes next is fetched in whole
//! segments, so that one request serves many blocks and arrives before they are wanted.
//!
//! Segments stay compressed, unverified and in memory. Only a block that is then read gets hashed and
//! cached, so a wrong guess evicts nothing. A segment is a prefetch to the limiter and to the ladder.

mod runs;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{
    sync::SetOnce,
    time::{sleep, timeout},
};

use self::runs::Runs;
use crate::{
    cache::TenantCache,
    snapshot::{BlockRef, PACK_BYTES},
    store::{PackId, TenantStore},
    tenant::TenantId,
};

const SEGMENT_BYTES: u64 = 1 << 20;
const SEGMENTS_IN_A_PACK: u64 = PACK_BYTES as u64 / SEGMENT_BYTES;
/// One run's window is at most this part of the budget, so that several fit.
const WINDOWS: u64 = 4;
/// A segment that has not been used by then was a wrong guess.
const LIFETIME: Duration = Duration::from_secs(10);

/// An upload is known by its first pack.
type Key = (TenantId, PackId, u64);
/// `None` if the fetch failed.
type Segment = Arc<SetOnce<Option<Bytes>>>;

/// The host's segments.
pub(super) struct Ahead {
    capacity: u64,
    deadline: Duration,
    state: Mutex<State>,
}

struct State {
    runs: HashMap<TenantId, Runs<PackId>>,
    segments: LruCache<Key, Segment>,
}

impl Ahead {
    pub(super) fn new(max_bytes: u64, deadline: Duration) -> Self {
        Self {
            capacity: max_bytes / SEGMENT_BYTES,
            deadline,
            state: Mutex::new(State {
                runs: HashMap::new(),
                segments: LruCache::unbounded(),
            }),
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.state.lock().segments.len() as u64 * SEGMENT_BYTES
    }

    /// Notes a miss and fetches ahead of it. Gives the block's frame if that had been fetched ahead.
    pub(super) async fn frame(
        self: &Arc<Self>,
        store: &TenantStore,
        cache: &TenantCache,
        block: &BlockRef,
    ) -> Option<Bytes> {
        let start = u64::from(block.pack().number()) * PACK_BYTES as u64;
        let frame = start + block.range().start..start + block.range().end;
        let mut parts = Vec::new();
        for (number, segment) in self.advance(store, cache, block.pack().sibling(0), &frame)? {
            let bytes = segment.wait().await.as_ref()?;
            let within = |at: u64| {
                usize::try_from(at.saturating_sub(number * SEGMENT_BYTES).min(SEGMENT_BYTES))
            };
            let part = bytes.get(within(frame.start).ok()?..within(frame.end).ok()?)?;
            parts.push(bytes.slice_ref(part));
        }
        Some(match &parts[..] {
            [whole] => whole.clone(),
            _ => parts.concat().into(),
        })
    }

    /// Moves the window on, and gives the segments that hold `frame` if all are there or coming.
    fn advance(
        self: &Arc<Self>,
        store: &TenantStore,
        cache: &TenantCache,
        upload: PackId,
        frame: &Range<u64>,
    ) -> Option<Vec<(u64, Segment)>> {
        let key = |number| (cache.tenant_id().clone(), upload, number);
        let State { runs, segments } = &mut *self.state.lock();
        let first = frame.start / SEGMENT_BYTES;
        let holding = (first..frame.end.div_ceil(SEGMENT_BYTES))
            .map(|number| Some((number, segments.get(&key(number))?.clone())))
            .collect();
        // The run has left this one behind, and reads out of order reach no further back.
        if let Some(passed) = first.checked_sub(3) {
            segments.demote(&key(passed));
        }
        let runs = runs.entry(cache.tenant_id().clone()).or_default();
        for number in runs.miss(upload, frame, self.capacity.div_ceil(WINDOWS)) {
            if segments.get(&key(number)).is_some() {
                continue;
            }
            let Some(segment) = self.fetch(store, cache, key(number)) else {
                break;
            };
            if segments.len() as u64 == self.capacity {
                segments.pop_lru();
            }
            segments.push(key(number), segment);
        }
        holding
    }

    fn fetch(
        self: &Arc<Self>,
        store: &TenantStore,
        cache: &TenantCache,
        key: Key,
    ) -> Option<Segment> {
        let (_, upload, number) = key;
        let pack = upload.sibling((number / SEGMENTS_IN_A_PACK).try_into().ok()?);
        let start = number % SEGMENTS_IN_A_PACK * SEGMENT_BYTES;
        let permit = cache.speculative_permit(SEGMENT_BYTES).ok()?;
        let (this, store, segment) = (self.clone(), store.clone(), Segment::default());
        let arrival = segment.clone();
        tokio::spawn(async move {
            let read = store.read_pack_up_to(pack, start..start + SEGMENT_BYTES);
            let bytes = timeout(this.deadline, read).await.ok().and_then(Result::ok);
            // Nothing else sets it.
            let _ = arrival.set(bytes);
            let ours = Arc::downgrade(&arrival);
            drop((permit, arrival));
            sleep(LIFETIME).await;
            let segments = &mut this.state.lock().segments;
            if (segments.peek(&key)).is_some_and(|kept| Arc::as_ptr(kept) == ours.as_ptr()) {
                segments.pop(&key);
            }
        });
        Some(segment)
    }
}
