//! Resolved settings and the admission rule. A policy is valid by construction and never changes.

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use crate::{
    Error, Result, VolumeLease,
    lease::Locker,
    settings::{
        DEADLINE_KEY, DEADLINE_VAR, LOCK_DIR_KEY, LOCK_DIR_VAR, OLD_RESERVE_VAR, RESERVE_KEY,
        RESERVE_VAR,
    },
    volume::Volume,
};

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The caller gave the value, under this key.
    Key(&'static str),
    /// This environment variable.
    Environment(&'static str),
    /// [`Settings::default_reserve_bytes`](crate::Settings::default_reserve_bytes).
    ApplicationDefault,
    /// This library's default.
    Default,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Key(name) | Self::Environment(name) => name,
            Self::ApplicationDefault => "application default",
            Self::Default => "default",
        })
    }
}

/// A value and its source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting<T> {
    /// The value in force.
    pub value: T,
    /// Where the value came from.
    pub source: Source,
}

impl<T> Setting<T> {
    pub(crate) fn new(value: T, source: Source) -> Self {
        Self { value, source }
    }
}

/// The reserve, deadline and lock directory in force. Made by [`Settings`](crate::Settings).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub(crate) reserve: Setting<u64>,
    pub(crate) deadline_ms: Setting<u64>,
    pub(crate) lock_dir: Setting<PathBuf>,
}

impl Policy {
    /// The free bytes at or below which writes are refused.
    pub fn reserve_bytes(&self) -> &Setting<u64> {
        &self.reserve
    }

    /// How long a caller waits for the lease or a connection.
    pub fn deadline_ms(&self) -> &Setting<u64> {
        &self.deadline_ms
    }

    /// Where the lock files live.
    pub fn lock_dir(&self) -> &Setting<PathBuf> {
        &self.lock_dir
    }

    /// Makes a child process resolve the same values, whatever else it inherits.
    pub fn pass_to<'c>(&self, child: &'c mut Command) -> &'c mut Command {
        child
            .env(RESERVE_VAR, self.reserve.value.to_string())
            .env_remove(OLD_RESERVE_VAR)
            .env(DEADLINE_VAR, self.deadline_ms.value.to_string())
            .env(LOCK_DIR_VAR, &self.lock_dir.value)
    }

    /// Takes the lease of the volume that holds `dir`, keeping guarded writers off it until dropped.
    pub fn lease(&self, dir: impl AsRef<Path>) -> Result<VolumeLease> {
        let volume = Volume::capture(dir.as_ref())?;
        let lease = Locker::default().acquire(self, &volume)?;
        volume.verify().map(|()| lease)
    }

    pub(crate) fn deadline(&self) -> Duration {
        Duration::from_millis(self.deadline_ms.value)
    }

    /// Requires more free bytes than reserve plus headroom. If that sum overflows, no volume has
    /// them.
    pub(crate) fn admit(&self, available_bytes: u64, headroom_bytes: u64) -> Result<()> {
        let reserve_bytes = self.reserve.value;
        let floor = reserve_bytes.saturating_add(headroom_bytes);
        if floor == 0 || available_bytes > floor {
            return Ok(());
        }
        Err(Error::CapacityRefused {
            available_bytes,
            reserve_bytes,
            headroom_bytes,
        })
    }

    /// The first key whose value differs. Sources may differ freely.
    pub(crate) fn difference(&self, other: &Self) -> Option<&'static str> {
        let real = |dir: &PathBuf| dir.canonicalize().unwrap_or_else(|_| dir.clone());
        if self.reserve.value != other.reserve.value {
            Some(RESERVE_KEY)
        } else if self.deadline_ms.value != other.deadline_ms.value {
            Some(DEADLINE_KEY)
        } else {
            (real(&self.lock_dir.value) != real(&other.lock_dir.value)).then_some(LOCK_DIR_KEY)
        }
    }
}
