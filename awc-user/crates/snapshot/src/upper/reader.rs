//! Stores the files of one pass, reading only those that are not known to be as they were.
//!
//! A stamp vouches for content only if, when that was read, the stamp's tick was over and nobody had
//! the file open for writing. A store to a dirty mapped page moves no ctime, and neither does the
//! rest of a write that has begun.

use std::{collections::HashMap, sync::Arc};

use super::{
    Upper,
    capture::{Check, Pass},
    file::{Digest, Opened},
    item::Item,
    stamp::{Stamp, Tick},
};
use crate::{
    Error,
    content::{ContentWriter, Piece},
};
use awc_sys::inode::{Inode, may_have_writers};

pub(super) struct Content {
    pub stamp: Stamp,
    /// Whether it cannot change without its stamp.
    pub is_settled: bool,
    pub size: u64,
    pub pieces: Vec<Piece>,
    pub digest: [u8; 32],
}

impl Content {
    pub(super) fn new(stamp: Stamp, is_settled: bool, size: u64, pieces: Vec<Piece>) -> Self {
        let mut digest = Digest::new(size);
        pieces
            .iter()
            .for_each(|piece| digest.add(piece.end, &piece.hash));
        Self {
            stamp,
            is_settled,
            size,
            pieces,
            digest: digest.finish(),
        }
    }

    pub(super) fn data_bytes(&self) -> u64 {
        self.pieces
            .iter()
            .map(|piece| u64::from(piece.length))
            .sum()
    }
}

pub(super) struct Reader<'a, 'u> {
    pub upper: &'a Upper,
    pub writer: &'a mut ContentWriter<'u>,
    /// The latest of each inode number, from any pass.
    pub contents: &'a mut HashMap<u64, Arc<Content>>,
    /// What this pass has read of files with several names.
    pub linked: HashMap<Inode, Arc<Content>>,
    pub pass: Pass,
    pub check: Check<'a>,
}

impl Reader<'_, '_> {
    pub(super) fn content(&mut self, item: &Item) -> Result<Arc<Content>, Error> {
        let earlier = self.contents.get(&item.stamp.inode.get()).cloned();
        let settled = earlier
            .as_ref()
            .filter(|known| known.is_settled && known.stamp == item.stamp);
        if let Some(content) = self.linked.get(&item.inode).or(settled) {
            return Ok(content.clone());
        }
        let content = Arc::new(self.read(item, earlier.as_deref())?);
        self.contents
            .insert(item.stamp.inode.get(), content.clone());
        if item.has_other_names {
            self.linked.insert(item.inode.clone(), content.clone());
        }
        Ok(content)
    }

    fn read(&mut self, item: &Item, earlier: Option<&Content>) -> Result<Content, Error> {
        let (opened, check) = (Opened::new(self.upper, item)?, self.check);
        let now = Tick::now();
        let has_writers = opened.file.as_ref().is_none_or(may_have_writers);
        let (mut pieces, mut offset) = (Vec::new(), 0);
        while let Some(region) = opened.region(offset)? {
            offset = region.start;
            let fill = |buffer: &mut [u8]| check().and_then(|()| opened.read(&mut offset, buffer));
            self.writer.write(region, fill, |piece| {
                pieces.push(piece);
                Ok(())
            })?;
        }
        let is_unchanged = opened.stamp()? == Some(item.stamp);
        let is_settled = is_unchanged
            && !has_writers
            && item.stamp.is_before(now)
            && self.upper.stamps_every_write;
        let content = Content::new(item.stamp, is_settled, opened.size, pieces);
        self.pass.is_disturbed |= !is_unchanged;
        if is_settled {
            self.pass.settled_bytes += content.data_bytes();
        }
        // Only reading twice shows a writer that is at work in a mapping.
        if has_writers && earlier.is_none_or(|earlier| earlier.digest != content.digest) {
            let mut buffer = Vec::new();
            for piece in &content.pieces {
                check()?;
                self.pass.is_disturbed =
                    self.pass.is_disturbed || !opened.still_holds(piece, &mut buffer)?;
            }
        }
        Ok(content)
    }
}
