//! Pins, which keep a snapshot's data after it has been removed. They never expire.
//!
//! A pin counts only if its writer afterwards found the snapshot not removed, or still a head.
//! `gc` says why that is enough.

use std::{fmt, str::FromStr};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U64};

use super::{
    StoreError, TenantStore,
    key::{Key, PINS},
    lease::{Label, Token},
};
use awc_snapshot::{SnapshotId, UploadId, envelope};

const MAGIC: [u8; 4] = *b"AWCP";

/// All that a collector needs is in the key. No key is used again once it has been deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pin {
    pub(super) holder: Token,
    /// An upper's base, or the snapshot that a checkpoint is publishing.
    pub(super) snapshot: SnapshotId,
    /// For a checkpoint, the snapshot whose blocks it uses.
    pub(super) reused: Option<SnapshotId>,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Note {
    pub workspace: Label,
    pub host: Label,
    /// A checkpoint's upload, and the record that was newest before it if it moves the head.
    pub upload: UploadId,
    pub after: U64,
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.holder, self.snapshot)?;
        self.reused.map_or(Ok(()), |reused| write!(f, "-{reused}"))
    }
}

impl FromStr for Pin {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.splitn(3, '-');
        Ok(Self {
            holder: parts.next().unwrap_or_default().parse()?,
            snapshot: parts.next().unwrap_or_default().parse()?,
            reused: parts.next().map(str::parse).transpose()?,
        })
    }
}

impl TenantStore {
    pub(super) async fn put_pin(&self, pin: &Pin, note: &Note) -> Result<(), StoreError> {
        let note = envelope::seal(MAGIC, note.as_bytes());
        self.put(&Key::Pin(*pin), note.into()).await
    }

    pub(super) async fn note(&self, pin: &Pin) -> Result<Option<Note>, StoreError> {
        let key = Key::Pin(*pin);
        let found = self.get_record(&key).await?;
        found
            .map(|bytes| envelope::open(MAGIC, &bytes, self.path(&key).as_ref()))
            .transpose()
            .map_err(Into::into)
    }

    pub(super) async fn unpin(&self, pin: &Pin) -> Result<(), StoreError> {
        self.delete(&Key::Pin(*pin)).await
    }

    pub(super) async fn pins(&self) -> Result<Vec<Pin>, StoreError> {
        let listed = self.listing(PINS).await?;
        Ok(listed.into_iter().map(|(pin, _)| pin).collect())
    }
}
