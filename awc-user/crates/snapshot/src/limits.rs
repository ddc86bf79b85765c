//! The limits on a snapshot's size and structure. They apply to both writing and reading.

use crate::{Error, error::show};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    NameBytes,
    /// The depth of any entry. The root is at depth 0.
    Depth,
    DirEntries,
    FileBytes,
    /// The sum of the files' sizes. Holes count, and a file with hard links counts once.
    SnapshotBytes,
    /// The number of nodes of every kind, with the root. A file with hard links counts once.
    Objects,
    /// The memory that an import holds until its stream ends. The limits above leave hard
    /// links, xattrs and extents unbounded.
    MetadataBytes,
}

impl Limit {
    pub const ALL: [Self; 7] = [
        Self::NameBytes,
        Self::Depth,
        Self::DirEntries,
        Self::FileBytes,
        Self::SnapshotBytes,
        Self::Objects,
        Self::MetadataBytes,
    ];

    pub fn key(self) -> &'static str {
        match self {
            Self::NameBytes => "import.max_name_bytes",
            Self::Depth => "import.max_depth",
            Self::DirEntries => "import.max_dir_entries",
            Self::FileBytes => "import.max_file_bytes",
            Self::SnapshotBytes => "import.max_snapshot_bytes",
            Self::Objects => "import.max_objects",
            Self::MetadataBytes => "import.max_metadata_bytes",
        }
    }

    fn default_value(self) -> u64 {
        match self {
            Self::NameBytes => 255,
            Self::Depth => 64,
            Self::DirEntries => 100_000,
            Self::FileBytes => 64 << 30,
            Self::SnapshotBytes => 1 << 40,
            Self::Objects => 5_000_000,
            Self::MetadataBytes => 2 << 30,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{place}: {observed} is over the limit of {value}; the operator can raise {}", .limit.key())]
pub struct LimitExceeded {
    pub limit: Limit,
    pub value: u64,
    pub observed: u64,
    /// The path or the snapshot that exceeds the limit.
    pub place: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits([u64; Limit::ALL.len()]);

impl Default for Limits {
    fn default() -> Self {
        Self(Limit::ALL.map(Limit::default_value))
    }
}

impl Limits {
    pub const NONE: Self = Self([u64::MAX; _]);

    pub fn with(mut self, limit: Limit, value: u64) -> Self {
        self.0[limit as usize] = value;
        self
    }

    pub fn get(&self, limit: Limit) -> u64 {
        self.0[limit as usize]
    }

    pub(super) fn check(&self, limit: Limit, observed: u64, place: &[u8]) -> Result<(), Error> {
        let value = self.get(limit);
        if observed <= value {
            return Ok(());
        }
        Err(Error::Limit(LimitExceeded {
            limit,
            value,
            observed,
            place: show(place),
        }))
    }
}
