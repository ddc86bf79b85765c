//! What an upper held when it was captured: enough to tell whether it has changed since, and to
//! capture it again without reading or syncing what has not. `docs/formats.md` gives the bytes.

use std::collections::HashMap;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U64};

use super::{
    Upper,
    file::Opened,
    item::Item,
    stamp::{Stamp, Tick},
    walk::Walk,
};
use crate::{Error, Kind, NodeId, content::Chunker};

const GLANCE_NAMES: usize = 10_000;
const GLANCE_BYTES: u64 = 16 << 20;

/// How much work may go into showing that an upper is unchanged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// No more than the last checkpoint warrants, whatever the tenant has made since.
    Glance,
    Proof,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Line {
    pub stamp: Stamp,
    /// 1 if the inode cannot change without the stamp.
    pub is_settled: u8,
    pub size: U64,
    /// The file's id in the snapshot, or 0 if it has no name there.
    pub node: U64,
    pub digest: [u8; 32],
}

pub struct Ledger {
    pub(super) fingerprint: [u8; 32],
    /// One for each inode. Only a regular file's line has a size, a node and a digest.
    pub(super) lines: Vec<Line>,
}

/// Covers all that goes into a snapshot, and no ctime.
#[derive(Default)]
pub(super) struct Fingerprint(blake3::Hasher);

impl Fingerprint {
    pub(super) fn add(&mut self, depth: usize, name: &[u8], item: Option<&Item>, digest: [u8; 32]) {
        self.numbers(&[depth as u64, item.map_or(0, |item| item.kind as u64)]);
        self.bytes(name);
        let Some(item) = item else { return };
        let (attributes, origin) = (item.attributes, item.origin.map_or(0, NodeId::get));
        self.numbers(
            &[
                attributes.permissions,
                attributes.uid,
                attributes.gid,
                attributes.mtime.nanos,
            ]
            .map(u64::from),
        );
        self.numbers(&[
            attributes.mtime.seconds.cast_unsigned(),
            origin,
            item.is_opaque.into(),
            item.xattrs.len() as u64,
        ]);
        let redirect = item.redirect.as_deref().unwrap_or_default();
        for field in [item.inode.as_bytes(), &item.target, redirect, &digest] {
            self.bytes(field);
        }
        for (name, value) in &item.xattrs {
            self.bytes(name);
            self.bytes(value);
        }
    }

    /// Only the root has a step at depth 0, and it has no name.
    pub(super) fn add_indexed(&mut self, id: NodeId, item: &Item, digest: [u8; 32]) {
        self.add(0, &id.get().to_le_bytes(), Some(item), digest);
    }

    pub(super) fn finish(&self) -> [u8; 32] {
        self.0.finalize().into()
    }

    fn numbers(&mut self, numbers: &[u64]) {
        for number in numbers {
            self.0.update(&number.to_le_bytes());
        }
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.numbers(&[bytes.len() as u64]);
        self.0.update(bytes);
    }
}

impl Ledger {
    pub fn encode(&self) -> Vec<u8> {
        [&self.fingerprint, self.lines.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (fingerprint, lines) = bytes.split_first_chunk()?;
        Some(Self {
            fingerprint: *fingerprint,
            lines: <[Line]>::ref_from_bytes(lines).ok()?.to_vec(),
        })
    }

    /// Has every file read again.
    pub fn distrust_stamps(&mut self) {
        self.lines.iter_mut().for_each(|line| line.is_settled = 0);
    }

    /// Whether the upper still holds just this. It reads the files whose stamps prove nothing.
    pub fn matches(&self, upper: &Upper, effort: Effort) -> Result<bool, Error> {
        let (names_left, mut bytes_left) = match effort {
            Effort::Glance => (2 * self.lines.len() + GLANCE_NAMES, GLANCE_BYTES),
            Effort::Proof => (usize::MAX, u64::MAX),
        };
        let lines = self.lines.iter().map(|line| (line.stamp.inode.get(), line));
        let (lines, mut chunker): (HashMap<_, _>, _) = (lines.collect(), Chunker::new());
        let mut verified = HashMap::new();
        // `None` as soon as a file is not known to be the same.
        let mut digest_of = |item: Option<&Item>| {
            let Some(item) = item.filter(|item| item.kind == Kind::File) else {
                return Ok(Some([0; 32]));
            };
            let line = lines.get(&item.stamp.inode.get());
            let Some(line) = line.filter(|line| line.size == item.size) else {
                return Ok(None);
            };
            if (line.is_settled == 1 && line.stamp == item.stamp)
                || verified.insert(item.inode.clone(), item.stamp) == Some(item.stamp)
            {
                return Ok(Some(line.digest));
            }
            if effort == Effort::Glance && item.size > bytes_left {
                return Ok(None);
            }
            bytes_left = bytes_left.saturating_sub(item.size);
            let is_same = Opened::new(upper, item)?.digest(&mut chunker)? == line.digest;
            Ok::<_, Error>(is_same.then_some(line.digest))
        };
        let (mut walk, mut fingerprint) =
            (Walk::new(upper, Tick::now(), None), Fingerprint::default());
        walk.names_left = names_left;
        while let Some(step) = walk.next()? {
            match digest_of(step.item.as_deref())? {
                Some(digest) => {
                    fingerprint.add(step.depth, &step.name, step.item.as_deref(), digest)
                }
                None => return Ok(false),
            }
        }
        for (id, item) in walk.index()? {
            match digest_of(Some(&item))? {
                Some(digest) => fingerprint.add_indexed(id, &item, digest),
                None => return Ok(false),
            }
        }
        Ok(fingerprint.finish() == self.fingerprint)
    }
}
