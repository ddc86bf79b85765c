//! Blocks: the unit of fetching, verifying and caching.

use std::{collections::VecDeque, fmt, ops::Range};

use bytes::Bytes;
use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U32};

use super::Error;
use crate::{Buffer, PackId};

pub(super) const MAX_BLOCK_BYTES: usize = 1 << 20;
/// More than zstd makes of a block that does not compress.
const MAX_FRAME_BYTES: usize = MAX_BLOCK_BYTES + (8 << 10);
const RECENT_BLOCKS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockKind {
    Metadata,
    Content,
}

/// Where one zstd frame lies, and what it must decompress to.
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
    /// BLAKE3 of the uncompressed bytes.
    pub fn hash(&self) -> [u8; 32] {
        self.hash
    }

    /// Uncompressed.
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
        match self.decompress_unverified(frame) {
            Some(bytes)
                if bytes.len() as u64 == self.size() && blake3::hash(&bytes) == self.hash =>
            {
                Ok(bytes)
            }
            Some(_) => Err(Error::damaged(self, "its hash does not match")),
            None => Err(Error::damaged(self, "it does not decompress")),
        }
    }

    /// For the cache, which hashes whatever it is given.
    pub fn decompress_unverified(&self, frame: &[u8]) -> Option<Bytes> {
        Buffer::decompress(frame, self.size.get() as usize).ok()
    }

    /// Every parser asks this before it hands a reference out, so that sizes can be trusted.
    pub(super) fn in_bounds(&self) -> bool {
        (1..=MAX_BLOCK_BYTES).contains(&(self.size.get() as usize))
            && (1..=MAX_FRAME_BYTES).contains(&(self.stored.get() as usize))
    }
}

impl fmt::Display for BlockRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the block at byte {} of packs/{}",
            self.offset, self.pack
        )
    }
}

/// Gives a reader its blocks, uncompressed and verified.
///
/// A reader keeps none: each call asks again for the few pages on its path.
pub trait BlockSource: Send + Sync {
    fn block(
        &self,
        block: &BlockRef,
        kind: BlockKind,
    ) -> impl Future<Output = Result<Bytes, Error>> + Send;

    /// Part of a content block. A cache tells one pass from reuse by the ranges that it is asked for.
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

/// Keeps the last few blocks, for a pass over a whole tree, in which neighbours share them.
pub(super) struct Recent<'a, S> {
    source: &'a S,
    blocks: Mutex<VecDeque<(BlockRef, Bytes)>>,
}

impl<'a, S> Recent<'a, S> {
    pub(super) fn new(source: &'a S) -> Self {
        Self {
            source,
            blocks: Mutex::default(),
        }
    }

    fn take(&self, block: &BlockRef) -> Option<Bytes> {
        let mut blocks = self.blocks.lock();
        let at = blocks.iter().position(|(kept, _)| kept == block)?;
        blocks.remove(at).map(|(_, bytes)| bytes)
    }
}

impl<S: BlockSource> BlockSource for Recent<'_, S> {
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
