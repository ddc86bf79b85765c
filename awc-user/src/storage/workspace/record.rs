//! What is kept about a workspace beside its upper. `docs/formats.md` gives the fields.

use std::{fmt, io, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::storage::{
    lower::Owner,
    store::{StoreId, Token},
};
use awc_snapshot::SnapshotId;

pub(super) const VERSION: u32 = 1;

/// Random. It stands for the workspace wherever other users can look: in the mount table and
/// among the cgroups. A workspace that reuses a name gets another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct WorkspaceId(#[serde(with = "hex")] [u8; 8]);

impl WorkspaceId {
    pub(super) fn new() -> io::Result<Self> {
        let random = getrandom::u64().map_err(io::Error::other)?;
        Ok(Self(random.to_le_bytes()))
    }

    /// The source of its mounts in the mount table.
    pub(super) fn source(self) -> String {
        format!("{SOURCE_PREFIX}{self}")
    }
}

pub(super) const SOURCE_PREFIX: &str = "awc:";

impl fmt::Display for WorkspaceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub version: u32,
    pub id: WorkspaceId,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since 1970.
    pub created_at: u64,
    /// Of the snapshot beneath the upper, so that mounting again need not ask the store.
    #[serde(with = "hex")]
    pub manifest: Vec<u8>,
    /// The digest of the upper's own attributes when it was made.
    #[serde(with = "hex")]
    pub root: [u8; 32],
    /// The store that has the snapshot. `None` if that store had no identity.
    pub store: Option<StoreId>,
}

impl Record {
    pub(super) fn parse(text: &[u8]) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_slice(text)? {
            Versioned { version: VERSION } => Ok(serde_json::from_slice(text)?),
            Versioned { version } => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                format!(
                    "it has format version {version} and this awcd reads version {VERSION}; upgrade awcd"
                ),
            )),
        }
    }

    pub(super) fn snapshot(&self) -> SnapshotId {
        SnapshotId::of(&self.manifest)
    }

    /// Stands for this upper in the store.
    pub(super) fn token(&self) -> Token {
        let id = u128::from(u64::from_be_bytes(self.id.0));
        Token((id << 64 | u128::from(self.created_at)).to_be_bytes())
    }

    pub(super) fn owner(&self) -> Owner {
        Owner {
            uid: self.uid,
            gid: self.gid,
        }
    }
}

/// How a workspace is to be mounted, from `mount` until `unmount`, whatever befalls the daemon.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Intent {
    pub read_only: bool,
    pub at: Option<Spot>,
}

/// Enough to find a directory that was given with `--at`, and to know it for the same one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Spot {
    pub path: PathBuf,
    pub inode: u64,
    pub uid: u32,
}
