//! Cuts files into chunks and gathers the chunks into blocks. A chunk is stored once.

use std::{collections::HashMap, mem, ops::Range};

use fastcdc::v2020::FastCDC;
use zerocopy::IntoBytes;

use crate::{
    BlockRef, Error, NodeId, at_most,
    block::MAX_BLOCK_BYTES,
    packer::Packer,
    records::{Chunk, Table, key},
    to_u32,
};

// Changing these sizes breaks no reader, but no new chunk would match an old one.
const MIN_CHUNK_BYTES: usize = 64 << 10;
const AVERAGE_CHUNK_BYTES: usize = 128 << 10;
const MAX_CHUNK_BYTES: usize = 512 << 10;
const WINDOW_BYTES: usize = 4 * MAX_CHUNK_BYTES;

/// An extent whose block has a number in the [`Packer`], but may have no place in a pack yet.
pub(super) struct PendingExtent {
    pub end: u64,
    pub block: usize,
    pub within: u32,
    pub length: u32,
    pub hash: [u8; 32],
}

impl PendingExtent {
    /// Returns the key and the value of the record that makes this an extent of `file`.
    pub(super) fn to_record(
        &self,
        file: NodeId,
        packer: &mut Packer<'_>,
    ) -> Result<[Vec<u8>; 2], Error> {
        let chunk = Chunk {
            block: packer.locate(self.block)?,
            within: self.within.into(),
            length: self.length.into(),
            hash: self.hash,
        };
        let key = key(Table::Extent, file, &self.end.to_be_bytes());
        Ok([key, chunk.as_bytes().into()])
    }
}

pub(super) struct Chunker {
    window: Vec<u8>,
}

impl Chunker {
    pub(super) fn new() -> Self {
        let window = vec![0; WINDOW_BYTES];
        Self { window }
    }

    /// Cuts one region of a file. `fill` supplies its bytes in order, and `take` gets each chunk
    /// with the offset at which it ends.
    pub(super) fn cut(
        &mut self,
        region: Range<u64>,
        mut fill: impl FnMut(&mut [u8]) -> Result<(), Error>,
        mut take: impl FnMut(u64, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut position = region.start;
        let mut held = 0..0;
        while position < region.end {
            let left = region.end - position;
            // A cut depends on content alone only if the chunker sees a whole chunk's worth.
            if held.len() < at_most(left, MAX_CHUNK_BYTES) {
                self.window.copy_within(held.clone(), 0);
                let end = at_most(left, WINDOW_BYTES);
                fill(&mut self.window[held.len()..end])?;
                held = 0..end;
            }
            let (min, max) = (MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
            let chunker = FastCDC::new(&self.window, min, AVERAGE_CHUNK_BYTES, max);
            let (_, cut) = chunker.cut(held.start, held.len());
            let chunk = held.start..cut;
            held.start = cut;
            position += chunk.len() as u64;
            take(position, &self.window[chunk])?;
        }
        Ok(())
    }
}

pub(super) struct ContentWriter<'a> {
    packer: Packer<'a>,
    chunker: Chunker,
    block: Vec<u8>,
    /// The block number and the offset of each chunk so far, by the chunk's hash.
    known: HashMap<[u8; 32], (usize, u32)>,
    reused: HashMap<BlockRef, usize>,
}

impl<'a> ContentWriter<'a> {
    pub(super) fn new(packer: Packer<'a>) -> Self {
        Self {
            packer,
            chunker: Chunker::new(),
            block: Vec::new(),
            known: HashMap::new(),
            reused: HashMap::new(),
        }
    }

    /// Makes later writes of the same bytes use this stored chunk. Call it before the first write.
    pub(super) fn reuse(&mut self, chunk: &Chunk, end: u64) -> PendingExtent {
        let block =
            *(self.reused.entry(chunk.block)).or_insert_with(|| self.packer.reuse(chunk.block));
        let (within, length, hash) = (chunk.within.get(), chunk.length.get(), chunk.hash);
        self.known.insert(hash, (block, within));
        PendingExtent {
            end,
            block,
            within,
            length,
            hash,
        }
    }

    /// Stores one region of a file. `fill` supplies its bytes in order.
    pub(super) fn write(
        &mut self,
        region: Range<u64>,
        fill: impl FnMut(&mut [u8]) -> Result<(), Error>,
        mut emit: impl FnMut(PendingExtent) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.chunker.cut(region, fill, |end, chunk| {
            let hash = blake3::hash(chunk).into();
            let (block, within) = match self.known.get(&hash) {
                Some(&place) => place,
                None => {
                    if self.block.len() + chunk.len() > MAX_BLOCK_BYTES {
                        let empty = Vec::with_capacity(MAX_BLOCK_BYTES);
                        let full = mem::replace(&mut self.block, empty);
                        self.packer.push(full.into())?;
                    }
                    let place = (self.packer.next_number(), to_u32(self.block.len()));
                    self.block.extend_from_slice(chunk);
                    self.known.insert(hash, place);
                    place
                }
            };

            let length = to_u32(chunk.len());
            emit(PendingExtent {
                end,
                block,
                within,
                length,
                hash,
            })
        })
    }

    pub(super) fn finish(mut self) -> Result<Packer<'a>, Error> {
        if !self.block.is_empty() {
            self.packer.push(self.block.into())?;
        }
        Ok(self.packer)
    }
}
