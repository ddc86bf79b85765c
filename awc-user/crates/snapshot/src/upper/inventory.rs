//! The inventory of what an upper held when it was captured. It shows whether the upper has changed
//! since, and lets the next capture skip unchanged files. `docs/formats.md` gives the bytes.

use std::collections::HashMap;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U64};

use super::{
    Upper,
    file::OpenFile,
    item::UpperItem,
    stamp::{ChangeStamp, Tick},
    walk::UpperWalk,
};
use crate::{Error, Kind, NodeId, content::Chunker};

const QUICK_NAMES: usize = 10_000;
const QUICK_BYTES: u64 = 16 << 20;

/// How much work may go into showing that an upper is unchanged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CompareEffort {
    /// Do work in proportion to the last checkpoint only, however much the tenant has written
    /// since.
    Quick,
    Exact,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct InodeRecord {
    pub stamp: ChangeStamp,
    /// 1 if the inode cannot change without its stamp changing too.
    pub is_stable: u8,
    pub size: U64,
    /// The file's id in the snapshot, or 0 if it has no name there.
    pub node: U64,
    pub digest: [u8; 32],
}

pub struct UpperInventory {
    pub(super) fingerprint: [u8; 32],
    /// One record for each inode. Only a regular file's record has a size, a node and a digest.
    pub(super) inodes: Vec<InodeRecord>,
}

/// A hash of everything in an upper that goes into a snapshot. It covers no ctime.
#[derive(Default)]
pub(super) struct Fingerprint(blake3::Hasher);

impl Fingerprint {
    pub(super) fn add(
        &mut self,
        depth: usize,
        name: &[u8],
        item: Option<&UpperItem>,
        digest: [u8; 32],
    ) {
        self.numbers(&[depth as u64, item.map_or(0, |item| item.kind as u64)]);
        self.bytes(name);
        let Some(item) = item else { return };
        let (attributes, origin) = (item.attributes, item.origin.map_or(0, NodeId::get));
        let (uid, gid, mtime) = (attributes.uid, attributes.gid, attributes.mtime);
        self.numbers(&[attributes.permissions, uid, gid, mtime.nanos].map(u64::from));
        self.numbers(&[mtime.seconds.cast_unsigned(), origin]);
        self.numbers(&[item.is_opaque.into(), item.xattrs.len() as u64]);
        let redirect = item.redirect.as_deref().unwrap_or_default();
        for field in [item.inode.as_bytes(), &item.target, redirect, &digest] {
            self.bytes(field);
        }
        for (name, value) in &item.xattrs {
            self.bytes(name);
            self.bytes(value);
        }
    }

    /// Adds a file of the index. Its depth of 0 is unambiguous, as the root has no name.
    pub(super) fn add_indexed(&mut self, id: NodeId, item: &UpperItem, digest: [u8; 32]) {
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

impl UpperInventory {
    pub fn encode(&self) -> Vec<u8> {
        [&self.fingerprint, self.inodes.as_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (fingerprint, inodes) = bytes.split_first_chunk()?;
        Some(Self {
            fingerprint: *fingerprint,
            inodes: <[InodeRecord]>::ref_from_bytes(inodes).ok()?.to_vec(),
        })
    }

    /// Makes the next comparison or capture read every file again.
    pub fn distrust_stamps(&mut self) {
        self.inodes
            .iter_mut()
            .for_each(|record| record.is_stable = 0);
    }

    /// Whether the upper is unchanged. This reads the files whose stamps do not prove that.
    pub fn matches(&self, upper: &Upper, effort: CompareEffort) -> Result<bool, Error> {
        let (names_left, mut bytes_left) = match effort {
            CompareEffort::Quick => (2 * self.inodes.len() + QUICK_NAMES, QUICK_BYTES),
            CompareEffort::Exact => (usize::MAX, u64::MAX),
        };
        let inodes = self.inodes.iter();
        let inodes = inodes.map(|record| (record.stamp.inode.get(), record));
        let (inodes, mut chunker): (HashMap<_, _>, _) = (inodes.collect(), Chunker::new());
        let mut verified = HashMap::new();
        // Returns `None` for a file that is not known to be unchanged.
        let mut digest_of = |item: Option<&UpperItem>| {
            let Some(item) = item.filter(|item| item.kind == Kind::File) else {
                return Ok(Some([0; 32]));
            };
            let record = inodes.get(&item.stamp.inode.get());
            let Some(record) = record.filter(|record| record.size == item.size) else {
                return Ok(None);
            };
            if (record.is_stable == 1 && record.stamp == item.stamp)
                || verified.insert(item.inode.clone(), item.stamp) == Some(item.stamp)
            {
                return Ok(Some(record.digest));
            }
            if effort == CompareEffort::Quick && item.size > bytes_left {
                return Ok(None);
            }
            bytes_left = bytes_left.saturating_sub(item.size);
            let is_same = OpenFile::new(upper, item)?.digest(&mut chunker)? == record.digest;
            Ok::<_, Error>(is_same.then_some(record.digest))
        };
        let mut walk = UpperWalk::new(upper, Tick::now(), None);
        let mut fingerprint = Fingerprint::default();
        walk.names_left = names_left;
        while let Some(step) = walk.next()? {
            let item = step.item.as_deref();
            match digest_of(item)? {
                Some(digest) => fingerprint.add(step.depth, &step.name, item, digest),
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
