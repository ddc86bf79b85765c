//! A prefetch profile: some of a snapshot's blocks, in the order in which they were first read.

use bytes::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{BlockKind, BlockRef, FormatError, SnapshotId, envelope};

const MAGIC: [u8; 4] = *b"AWCF";
/// This many blocks fit in one of the store's small objects.
const MAX_BLOCKS: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile(Vec<ProfileBlock>);

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
struct ProfileBlock {
    block: BlockRef,
    is_metadata: u8,
}

impl Profile {
    pub fn is_full(&self) -> bool {
        self.0.len() >= MAX_BLOCKS
    }

    /// Adds a block, unless the profile is full.
    pub fn push(&mut self, block: BlockRef, kind: BlockKind) {
        if !self.is_full() {
            let is_metadata = (kind == BlockKind::Metadata).into();
            self.0.push(ProfileBlock { block, is_metadata });
        }
    }

    pub fn blocks(&self) -> impl Iterator<Item = (&BlockRef, BlockKind)> {
        self.0.iter().map(|step| match step.is_metadata {
            0 => (&step.block, BlockKind::Content),
            _ => (&step.block, BlockKind::Metadata),
        })
    }

    pub fn encode(&self) -> Bytes {
        envelope::seal(MAGIC, self.0.as_bytes())
    }

    /// Returns an empty profile if the record is missing or damaged. A record of a newer version is
    /// an error, so that it is not overwritten.
    pub fn decode(record: Option<&[u8]>, of: SnapshotId) -> Result<Self, FormatError> {
        let object = format!("profiles/{of}");
        let body = match record.map(|record| envelope::body(MAGIC, record, &object)) {
            Some(Ok(body)) => body,
            Some(Err(error @ FormatError::Version { .. })) => return Err(error),
            Some(Err(_)) | None => &[],
        };
        let steps = <[ProfileBlock]>::ref_from_bytes(body).unwrap_or_default();
        let sound = steps.iter().filter(|step| step.block.in_bounds());
        Ok(Self(sound.take(MAX_BLOCKS).copied().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_anywhere_empties_a_profile_and_a_false_size_drops_its_block() {
        let of = SnapshotId::of(b"");
        let block = |size: u32| BlockRef {
            size: size.into(),
            stored: 1.into(),
            ..zerocopy::FromZeros::new_zeroed()
        };
        let mut profile = Profile::default();
        profile.push(block(1), BlockKind::Metadata);
        let (sound, record) = (profile.clone(), profile.encode());
        for at in 0..record.len() {
            let mut flipped = record.to_vec();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &record[..at]] {
                let decoded = Profile::decode(Some(damaged), of).unwrap();
                assert_eq!(decoded, Profile::default());
            }
        }
        profile.push(block(u32::MAX), BlockKind::Content);
        assert_eq!(Profile::decode(Some(&profile.encode()), of).unwrap(), sound);
    }
}
