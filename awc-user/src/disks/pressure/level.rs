//! The six levels of the ladder.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How close a volume is to trouble. Each level adds to the ones below it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Level {
    #[default]
    Normal,
    CacheEviction,
    PrefetchDisabled,
    NewMountsDisabled,
    UpperWritesAtRisk,
    Emergency,
}

impl Level {
    pub(crate) const ALL: [Self; 6] = [
        Self::Normal,
        Self::CacheEviction,
        Self::PrefetchDisabled,
        Self::NewMountsDisabled,
        Self::UpperWritesAtRisk,
        Self::Emergency,
    ];

    pub(crate) fn number(self) -> usize {
        self as usize
    }

    pub(crate) fn label(self) -> &'static str {
        awc_protocol::level::Level::from(self).label()
    }
}

impl From<Level> for awc_protocol::level::Level {
    fn from(level: Level) -> Self {
        Self::ALL[level.number()]
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.label())
    }
}
