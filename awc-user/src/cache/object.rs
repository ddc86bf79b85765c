//! What the cache holds: a run of bytes, named by their BLAKE3.

use std::ops::Range;

pub(super) type Hash = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Content,
    Metadata,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Object {
    pub hash: Hash,
    pub size: u32,
    pub kind: Kind,
}

impl Object {
    /// Sizes come from manifests, which are untrusted, and an object is loaded whole.
    pub(crate) const MAX_BYTES: u32 = 16 << 20;

    pub(crate) fn whole(&self) -> Range<u32> {
        0..self.size
    }

    pub(super) fn name(&self) -> blake3::Hash {
        self.hash.into()
    }

    pub(super) fn is(&self, bytes: &[u8]) -> bool {
        bytes.len() == self.size as usize && blake3::hash(bytes) == self.hash
    }
}
