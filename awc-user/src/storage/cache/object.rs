//! What the cache holds: a run of bytes, named by their BLAKE3.

use std::ops::Range;

use bytes::Bytes;
use zstd::zstd_safe::get_frame_content_size;

use awc_snapshot::Buffer;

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

/// An object as it came from the store.
pub(crate) struct Fetched {
    pub(super) bytes: Bytes,
    /// What its file is to hold.
    pub(super) stored: Bytes,
}

impl Fetched {
    /// `frame` decompresses to `bytes`. It is kept if it saves an eighth, and states its size.
    pub(crate) fn new(bytes: Bytes, frame: &[u8]) -> Self {
        let is_worth_it = frame.len() <= bytes.len() / 8 * 7;
        let stored = match is_worth_it && stated_size(frame) == Some(bytes.len()) {
            true => Bytes::copy_from_slice(frame),
            false => bytes.clone(),
        };
        Self { bytes, stored }
    }
}

/// The bytes that have this hash, from a file that holds either them or their frame.
pub(super) fn unpack(stored: Bytes, hash: &Hash) -> Option<Bytes> {
    let is_it = |bytes: &Bytes| blake3::hash(bytes) == *hash;
    if is_it(&stored) {
        return Some(stored);
    }
    let bytes = Buffer::decompress(&stored, stated_size(&stored)?);
    bytes.ok().filter(is_it)
}

fn stated_size(frame: &[u8]) -> Option<usize> {
    let size = get_frame_content_size(frame).ok()??;
    (size <= Object::MAX_BYTES.into()).then(|| size.try_into().ok())?
}
