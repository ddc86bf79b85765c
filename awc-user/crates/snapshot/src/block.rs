//! Blocks: the unit of fetching, verifying and caching.

use std::{collections::VecDeque, fmt, ops::Range};

use bytes::Bytes;
use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U32};

use crate::{Buffer, Error, PackId};

pub(super) const MAX_BLOCK_BYTES: usize = 1 << 20;
/// This is more than zstd makes of a block that does not compress.
const MAX_FRAME_BYTES: usize = MAX_BLOCK_BYTES + (8 << 10);
const RECENT_BLOCKS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockKind {
    Metadata,
    Content,
}

/// Where one zstd frame lies in a pack, and what that frame must decompress to.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct BlockRef {
    pub(super) hash: [u8; 32],
    pub(super) pack: PackId,
    pub(super) offset: U32,
    pub(super) stored: U32,
    pub(super) size: U32,
}

impl BlockRef {
    /// The BLAKE3 hash of the uncompressed bytes.
    pub fn hash(&self) -> [u8; 32] {
        self.hash
    }

    /// The length of the uncompressed bytes.
    pub fn size(&self) -> u64 {
        self.size.get().into()
    }

    pub fn pack(&self) -> PackId {
        self.pack
    }

    pub fn range(&self) -> Range<u64> {
        let start = u64::from(self.offset.get());
        start..start + u64::from(self.stored.get())
    }

    /// Decompresses and verifies the bytes at [`Self::range`].
    pub fn decode(&self, frame: &[u8]) -> Result<Bytes, Error> {
        let bytes = self.decompress_unverified(frame);
        let bytes = bytes.ok_or_else(|| Error::damaged(self, "it does not decompress"))?;
        if bytes.len() as u64 != self.size() || blake3::hash(&bytes) != self.hash {
            return Err(Error::damaged(self, "its hash does not match"));
        }
        Ok(bytes)
    }

    /// Decompresses without checking the hash. This is for the cache, which checks the hash itself.
    pub fn decompress_unverified(&self, frame: &[u8]) -> Option<Bytes> {
        Buffer::decompress(frame, self.size.get() as usize).ok()
    }

    /// Whether both sizes are possible. Every parser checks this before it returns a reference.
    pub(super) fn in_bounds(&self) -> bool {
        (1..=MAX_BLOCK_BYTES).contains(&(self.size.get() as usize))
            && (1..=MAX_FRAME_BYTES).contains(&(self.stored.get() as usize))
    }
}

impl fmt::Display for BlockRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { offset, pack, .. } = self;
        write!(f, "the block at byte {offset} of packs/{pack}")
    }
}

/// Gives a reader its blocks, uncompressed and verified.
///
/// A reader caches no blocks: each of its calls asks again for the few pages on its path.
pub trait BlockSource: Send + Sync {
    fn block(
        &self,
        block: &BlockRef,
        kind: BlockKind,
    ) -> impl Future<Output = Result<Bytes, Error>> + Send;

    /// Returns part of a content block. A cache uses the ranges to tell a single pass from reuse.
    fn content(
        &self,
        block: &BlockRef,
        range: Range<u32>,
    ) -> impl Future<Output = Result<Bytes, Error>> + Send {
        async move {
            let bytes = self.block(block, BlockKind::Content).await?;
            let part = bytes.get(range.start as usize..range.end as usize);
            let outside = || Error::damaged(block, "an extent lies outside it");
            Ok(bytes.slice_ref(part.ok_or_else(outside)?))
        }
    }
}

/// Caches the last few blocks during a pass over a whole tree, where neighbours share blocks.
pub(super) struct RecentBlocks<'a, S> {
    source: &'a S,
    blocks: Mutex<VecDeque<(BlockRef, Bytes)>>,
}

impl<'a, S> RecentBlocks<'a, S> {
    pub(super) fn new(source: &'a S) -> Self {
        let blocks = Mutex::default();
        Self { source, blocks }
    }

    fn take(&self, block: &BlockRef) -> Option<Bytes> {
        let mut blocks = self.blocks.lock();
        let at = blocks.iter().position(|(kept, _)| kept == block)?;
        blocks.remove(at).map(|(_, bytes)| bytes)
    }
}

impl<S: BlockSource> BlockSource for RecentBlocks<'_, S> {
    async fn block(&self, block: &BlockRef, kind: BlockKind) -> Result<Bytes, Error> {
        let bytes = match self.take(block) {
            Some(bytes) => bytes,
            None => self.source.block(block, kind).await?,
        };
        let mut blocks = self.blocks.lock();
        blocks.truncate(RECENT_BLOCKS - 1);
        blocks.push_front((*block, bytes.clone()));
        Ok(bytes)
    }
}
