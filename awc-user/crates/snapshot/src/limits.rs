//! The structural limits, which bind both the writing and the reading of a snapshot.

use super::error::show;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    NameBytes,
    /// Of any entry. The root is at 0.
    Depth,
    DirEntries,
    FileBytes,
    /// The sum of the files' sizes, holes included, hard links once.
    SnapshotBytes,
    /// Nodes of every kind, the root included, hard links once.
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
    /// The path or the snapshot that broke it.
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

    pub(super) fn check(
        &self,
        limit: Limit,
        observed: u64,
        place: &[u8],
    ) -> Result<(), LimitExceeded> {
        match self.get(limit) {
            value if observed > value => Err(LimitExceeded {
                limit,
                value,
                observed,
                place: show(place),
            }),
            _ => Ok(()),
        }
    }
}
