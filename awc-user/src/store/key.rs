//! The names and ids that keys are made of. None can hold a separator or leave its directory.

use std::{fmt, str::FromStr, sync::Arc};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U32};

use super::{StoreError, pin::Pin};

const MAX_NAME_BYTES: usize = 128;

/// The name of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a valid name; use 1 to {MAX_NAME_BYTES} ASCII letters, digits, `.`, `_` and `-`, starting with a letter or digit, that do not spell a snapshot id"
)]
pub(crate) struct InvalidName(String);

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(name: &str) -> Result<Self, InvalidName> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.len() <= MAX_NAME_BYTES
            && name.chars().all(allowed)
            && name.parse::<SnapshotId>().is_err();
        match valid {
            true => Ok(Self(name.into())),
            false => Err(InvalidName(name.into())),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The BLAKE3 hash of a snapshot's manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SnapshotId(pub [u8; 32]);

impl SnapshotId {
    pub(crate) fn of(manifest: &[u8]) -> Self {
        Self(blake3::hash(manifest).into())
    }
}

impl FromStr for SnapshotId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl fmt::Display for SnapshotId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

/// Random, so that a writer can delete its own packs without asking who else uses them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct UploadId(pub(super) [u8; 16]);

impl fmt::Display for UploadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct PackId {
    pub(super) upload: UploadId,
    pub(super) number: U32,
}

impl PackId {
    pub(crate) fn number(self) -> u32 {
        self.number.get()
    }

    /// Another pack of the same upload, which need not exist.
    pub(crate) fn sibling(self, number: u32) -> Self {
        let (upload, number) = (self.upload, number.into());
        Self { upload, number }
    }
}

impl FromStr for PackId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (upload, number) = text.split_once('-').unwrap_or_default();
        Ok(Self {
            upload: UploadId(hex::FromHex::from_hex(upload)?),
            number: u32::from_be_bytes(hex::FromHex::from_hex(number)?).into(),
        })
    }
}

impl fmt::Display for PackId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:08x}", self.upload, self.number.get())
    }
}

/// An object within a tenant's prefix.
#[derive(Clone, Debug)]
pub(super) enum Key {
    Pack(PackId),
    Manifest(SnapshotId),
    Outcome(UploadId),
    Name(Name),
    Removed(SnapshotId),
    Profile(SnapshotId),
    Pin(Pin),
    Lease(Name, u64),
    /// By generation.
    Renewal(Name, u64),
    Probe([u8; 16]),
}

pub(super) const MANIFESTS: &str = "snapshots";
pub(super) const NAMES: &str = "names";
pub(super) const PACKS: &str = "packs";
pub(super) const REMOVED: &str = "removed";
pub(super) const PROFILES: &str = "profiles";
pub(super) const PINS: &str = "pins";
pub(super) const LEASES: &str = "leases";
pub(super) const RENEWALS: &str = "renewals";

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pack(id) => write!(f, "{PACKS}/{id}"),
            Self::Manifest(id) => write!(f, "{MANIFESTS}/{id}"),
            Self::Outcome(id) => write!(f, "uploads/{id}"),
            Self::Name(name) => write!(f, "{NAMES}/{name}"),
            Self::Removed(id) => write!(f, "{REMOVED}/{id}"),
            Self::Profile(id) => write!(f, "{PROFILES}/{id}"),
            Self::Pin(pin) => write!(f, "{PINS}/{pin}"),
            Self::Lease(name, number) => write!(f, "{LEASES}/{name}/{number:016x}"),
            Self::Renewal(name, generation) => write!(f, "{RENEWALS}/{name}-{generation:016x}"),
            Self::Probe(id) => write!(f, "probes/{}", hex::encode(id)),
        }
    }
}

pub(super) fn random() -> Result<[u8; 16], StoreError> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).map_err(|error| StoreError::Permanent {
        object: "a new id".to_owned(),
        cause: error.to_string(),
    })?;
    Ok(id)
}
