//! Cuts files into chunks and gathers the chunks into blocks. A chunk is stored once.

use std::{collections::HashMap, mem, ops::Range};

use fastcdc::v2020::FastCDC;

use super::{
    BlockRef, Error, at_most, block::MAX_BLOCK_BYTES, narrow, packer::Packer, records::Chunk,
};

// Changing these breaks no reader, but no new chunk would match an old one.
const MIN_CHUNK_BYTES: usize = 64 << 10;
const AVERAGE_CHUNK_BYTES: usize = 128 << 10;
const MAX_CHUNK_BYTES: usize = 512 << 10;
const WINDOW_BYTES: usize = 4 * MAX_CHUNK_BYTES;

/// An extent whose block has a number but no place yet.
pub(super) struct Piece {
    pub end: u64,
    pub block: usize,
    pub within: u32,
    pub length: u32,
    pub hash: [u8; 32],
}

pub(super) struct Chunker {
    window: Vec<u8>,
}

impl Chunker {
    pub(super) fn new() -> Self {
        Self {
            window: vec![0; WINDOW_BYTES],
        }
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
            let chunker = FastCDC::new(
                &self.window,
                MIN_CHUNK_BYTES,
                AVERAGE_CHUNK_BYTES,
                MAX_CHUNK_BYTES,
            );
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
    known: HashMap<[u8; 32], (usize, u32)>,
    adopted: HashMap<BlockRef, usize>,
}

impl<'a> ContentWriter<'a> {
    pub(super) fn new(packer: Packer<'a>) -> Self {
        Self {
            packer,
            chunker: Chunker::new(),
            block: Vec::new(),
            known: HashMap::new(),
            adopted: HashMap::new(),
        }
    }

    /// Lets a chunk that the store has already stand for the same bytes. Only before the first write.
    pub(super) fn adopt(&mut self, chunk: &Chunk, end: u64) -> Piece {
        let block =
            *(self.adopted.entry(chunk.block)).or_insert_with(|| self.packer.adopt(chunk.block));
        let (within, length, hash) = (chunk.within.get(), chunk.length.get(), chunk.hash);
        self.known.insert(hash, (block, within));
        Piece {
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
        mut emit: impl FnMut(Piece) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.chunker.cut(region, fill, |end, chunk| {
            let hash = blake3::hash(chunk).into();
            let (block, within) = match self.known.get(&hash) {
                Some(&place) => place,
                None => {
                    if self.block.len() + chunk.len() > MAX_BLOCK_BYTES {
                        let full =
                            mem::replace(&mut self.block, Vec::with_capacity(MAX_BLOCK_BYTES));
                        self.packer.push(full.into())?;
                    }
                    let place = (self.packer.next_number(), narrow(self.block.len()));
                    self.block.extend_from_slice(chunk);
                    self.known.insert(hash, place);
                    place
                }
            };

            let length = narrow(chunk.len());
            emit(Piece {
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
