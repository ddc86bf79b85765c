//! The names and ids that keys are made of. None can hold a separator or leave its directory.

use std::fmt;

use awc_snapshot::{Name, PackId, SnapshotId, UploadId};

use super::{StoreError, pin::Pin};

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
