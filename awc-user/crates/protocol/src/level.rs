//! The six levels of the pressure ladder.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// How close a volume is to being full or stalled. Each level keeps the effects of those below it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Level {
    #[default]
    Normal,
    CacheEviction,
    PrefetchDisabled,
    NewMountsDisabled,
    UpperWritesAtRisk,
    Emergency,
}

impl Level {
    pub const ALL: [Self; 6] = [
        Self::Normal,
        Self::CacheEviction,
        Self::PrefetchDisabled,
        Self::NewMountsDisabled,
        Self::UpperWritesAtRisk,
        Self::Emergency,
    ];

    /// The level's number, from 0 (`NORMAL`) to 5 (`EMERGENCY`).
    pub fn number(self) -> usize {
        self as usize
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Normal => "NORMAL",
            Self::CacheEviction => "CACHE_EVICTION",
            Self::PrefetchDisabled => "PREFETCH_DISABLED",
            Self::NewMountsDisabled => "NEW_MOUNTS_DISABLED",
            Self::UpperWritesAtRisk => "UPPER_WRITES_AT_RISK",
            Self::Emergency => "EMERGENCY",
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.label())
    }
}
