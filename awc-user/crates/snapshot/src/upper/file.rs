//! Reads the content of one file of an upper.

use std::{fs::File, io::ErrorKind, ops::Range, os::unix::fs::FileExt};

use rustix::{
    fs::{self, SeekFrom},
    io::Errno,
};

use super::{Upper, item::Item, stamp::Stamp, unreadable};
use crate::{
    Error,
    content::{Chunker, Piece},
};

/// Stands for a file's content: its size, and the place and hash of each chunk.
pub(super) struct Digest(blake3::Hasher);

impl Digest {
    pub(super) fn new(size: u64) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&size.to_le_bytes());
        Self(hasher)
    }

    pub(super) fn add(&mut self, end: u64, hash: &[u8; 32]) {
        self.0.update(&end.to_le_bytes()).update(hash);
    }

    pub(super) fn finish(&self) -> [u8; 32] {
        self.0.finalize().into()
    }
}

pub(super) struct Opened {
    /// `None` if it was deleted first. It then reads as empty.
    pub file: Option<File>,
    pub size: u64,
}

impl Opened {
    /// The size is the item's, so that what was checked against the limits is what is read.
    pub(super) fn new(upper: &Upper, item: &Item) -> Result<Self, Error> {
        let file = upper.open(&item.inode).map_err(unreadable)?;
        let size = if file.is_some() { item.size } else { 0 };
        Ok(Self { file, size })
    }

    pub(super) fn stamp(&self) -> Result<Option<Stamp>, Error> {
        let status = self.file.as_ref().map(fs::fstat).transpose();
        Ok(status.map_err(unreadable)?.as_ref().map(Stamp::of))
    }

    /// The first stretch at or after `from` that is not a hole.
    pub(super) fn region(&self, from: u64) -> Result<Option<Range<u64>>, Error> {
        let Some(file) = self.file.as_ref().filter(|_| from < self.size) else {
            return Ok(None);
        };
        let found = fs::seek(file, SeekFrom::Data(from))
            .and_then(|start| Ok((start, fs::seek(file, SeekFrom::Hole(start))?)));
        match found {
            Ok((start, end)) if start < self.size => {
                Ok(Some(start..end.clamp(start + 1, self.size)))
            }
            Ok(_) | Err(Errno::NXIO) => Ok(None),
            Err(error) => Err(unreadable(error)),
        }
    }

    /// Fills `buffer` and advances `offset`. What was cut off meanwhile reads as zeros.
    pub(super) fn read(&self, offset: &mut u64, mut buffer: &mut [u8]) -> Result<(), Error> {
        let mut position = *offset;
        *offset += buffer.len() as u64;
        while let Some(file) = self.file.as_ref().filter(|_| !buffer.is_empty()) {
            match file.read_at(buffer, position) {
                Ok(0) => break,
                Ok(count) => (buffer, position) = (&mut buffer[count..], position + count as u64),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
        buffer.fill(0);
        Ok(())
    }

    pub(super) fn digest(&self, chunker: &mut Chunker) -> Result<[u8; 32], Error> {
        let (mut digest, mut offset) = (Digest::new(self.size), 0);
        while let Some(region) = self.region(offset)? {
            offset = region.start;
            let fill = |buffer: &mut [u8]| self.read(&mut offset, buffer);
            chunker.cut(region, fill, |end, chunk| {
                digest.add(end, blake3::hash(chunk).as_bytes());
                Ok(())
            })?;
        }
        Ok(digest.finish())
    }

    pub(super) fn still_holds(&self, piece: &Piece, buffer: &mut Vec<u8>) -> Result<bool, Error> {
        buffer.resize(piece.length as usize, 0);
        self.read(&mut (piece.end - u64::from(piece.length)), buffer)?;
        Ok(blake3::hash(buffer) == piece.hash)
    }
}
