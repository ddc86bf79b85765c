//! Turns what the caller and the environment ask for into a [`Policy`].
//! Resolution is pure: the process's environment is read once, into an [`Environment`].

use std::{
    collections::HashMap,
    ffi::OsString,
    ops::RangeInclusive,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use crate::{Policy, Setting, Source};

pub(crate) const RESERVE_KEY: &str = "disk_reserve_bytes";
pub(crate) const DEADLINE_KEY: &str = "disk_guard_deadline_ms";
pub(crate) const LOCK_DIR_KEY: &str = "lock_dir";
pub(crate) const RESERVE_VAR: &str = "AWC_SQLITE_DISK_RESERVE_BYTES";
pub(crate) const OLD_RESERVE_VAR: &str = "AWC_DB_FREE_SPACE_FLOOR_BYTES";
pub(crate) const DEADLINE_VAR: &str = "AWC_SQLITE_DISK_GUARD_DEADLINE_MS";
pub(crate) const LOCK_DIR_VAR: &str = "AWC_VOLUME_LOCK_DIR";
const HOME_VARS: [&str; 2] = ["HOME", "USERPROFILE"];

const DEFAULT_RESERVE_BYTES: u64 = 1 << 30;
pub(crate) const DEFAULT_DEADLINE_MS: u64 = 2000;
const DEADLINE_RANGE_MS: RangeInclusive<u64> = 100..=10_000;

/// A setting that is invalid or contradicts another.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// A value is not a whole number in its range.
    #[error("{name} is {value:?}; give a whole number from {min} to {max}, with no unit")]
    #[non_exhaustive]
    Invalid {
        /// The key or variable.
        name: &'static str,
        /// The value that was given.
        value: String,
        /// The least allowed.
        min: u64,
        /// The most allowed.
        max: u64,
    },
    /// The two spellings of the reserve variable differ.
    #[error("{RESERVE_VAR} is {current} but {OLD_RESERVE_VAR} is {older}; unset the second")]
    #[non_exhaustive]
    ReservesDisagree {
        /// The value under the current name.
        current: u64,
        /// The value under the older name.
        older: u64,
    },
    /// Nothing names a lock directory.
    #[error("no lock directory: set {LOCK_DIR_KEY}, {LOCK_DIR_VAR} or HOME")]
    NoLockDir,
    /// The lock directory would depend on the working directory.
    #[error("the lock directory {path:?}, from {origin}, is relative; give an absolute path")]
    #[non_exhaustive]
    RelativeLockDir {
        /// The directory.
        path: PathBuf,
        /// The key or variable that named the directory.
        origin: Source,
    },
    /// This process already has the same file open under another policy.
    #[error("{path:?} is already open as {other:?} with another {key}; use one policy for both")]
    #[non_exhaustive]
    PolicyConflict {
        /// The name being opened.
        path: PathBuf,
        /// The name already open.
        other: PathBuf,
        /// The setting that differs.
        key: &'static str,
    },
}

/// The variables that settings are resolved against. Collect one from name and value pairs.
#[derive(Clone, Debug, Default)]
pub struct Environment(HashMap<OsString, OsString>);

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let convert = |(name, value): (K, V)| (name.into(), value.into());
        Self(pairs.into_iter().map(convert).collect())
    }
}

impl Environment {
    fn get(&self, name: &str) -> Option<&OsString> {
        self.0.get(std::ffi::OsStr::new(name))
    }

    fn number(
        &self,
        name: &'static str,
        range: RangeInclusive<u64>,
    ) -> Result<Option<Setting<u64>>, SettingsError> {
        let Some(text) = self.get(name) else {
            return Ok(None);
        };
        let value = number(name, &text.to_string_lossy(), range)?;
        Ok(Some(Setting::new(value, Source::Environment(name))))
    }
}

fn number(
    name: &'static str,
    text: &str,
    range: RangeInclusive<u64>,
) -> Result<u64, SettingsError> {
    let parsed = text.trim().parse().ok();
    let value = parsed.filter(|value| range.contains(value));
    value.ok_or_else(|| SettingsError::Invalid {
        name,
        value: text.to_owned(),
        min: *range.start(),
        max: *range.end(),
    })
}

/// What the caller asks for. The environment, then the defaults, supply the rest.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings {
    reserve: Option<u64>,
    default_reserve: Option<u64>,
    deadline_ms: Option<u64>,
    lock_dir: Option<PathBuf>,
}

impl Settings {
    /// Settings that leave every value to the environment and the defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuse writes when this many bytes or fewer are free. Zero turns off only this check.
    ///
    /// Overrides `AWC_SQLITE_DISK_RESERVE_BYTES` and `AWC_DB_FREE_SPACE_FLOOR_BYTES`.
    pub fn disk_reserve_bytes(mut self, bytes: impl Into<Option<u64>>) -> Self {
        self.reserve = bytes.into();
        self
    }

    /// The reserve to use, in place of 1 GiB, when neither the key nor the environment gives one.
    pub fn default_reserve_bytes(mut self, bytes: u64) -> Self {
        self.default_reserve = Some(bytes);
        self
    }

    /// How long to wait for the lease or a connection: 100 to 10,000, and 2000 by default.
    ///
    /// Overrides `AWC_SQLITE_DISK_GUARD_DEADLINE_MS`.
    pub fn disk_guard_deadline_ms(mut self, ms: impl Into<Option<u64>>) -> Self {
        self.deadline_ms = ms.into();
        self
    }

    /// Where the lock files live. Only writers that share it take turns.
    ///
    /// Overrides `AWC_VOLUME_LOCK_DIR`, and `.awc/sqlite-volume-locks` under `HOME` or `USERPROFILE`.
    pub fn lock_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.lock_dir = Some(dir.into());
        self
    }

    /// Resolves against the process's environment as it was at the first call.
    pub fn resolve(&self) -> Result<Policy, SettingsError> {
        static PROCESS: LazyLock<Environment> = LazyLock::new(|| {
            [RESERVE_VAR, OLD_RESERVE_VAR, DEADLINE_VAR, LOCK_DIR_VAR]
                .into_iter()
                .chain(HOME_VARS)
                .filter_map(|name| Some((name, std::env::var_os(name)?)))
                .collect()
        });
        self.resolve_in(&PROCESS)
    }

    /// Resolves against `env`. A number is validated even when another source overrides it.
    pub fn resolve_in(&self, env: &Environment) -> Result<Policy, SettingsError> {
        Ok(Policy {
            reserve: self.resolve_reserve(env)?,
            deadline_ms: self.resolve_deadline(env)?,
            lock_dir: self.resolve_lock_dir(env)?,
        })
    }

    fn resolve_reserve(&self, env: &Environment) -> Result<Setting<u64>, SettingsError> {
        let current = env.number(RESERVE_VAR, 0..=u64::MAX)?;
        let older = env.number(OLD_RESERVE_VAR, 0..=u64::MAX)?;
        if let (Some(current), Some(older)) = (&current, &older)
            && current.value != older.value
        {
            return Err(SettingsError::ReservesDisagree {
                current: current.value,
                older: older.value,
            });
        }
        let from = |source| move |bytes| Setting::new(bytes, source);
        let key = self.reserve.map(from(Source::Key(RESERVE_KEY)));
        let own = self.default_reserve.map(from(Source::ApplicationDefault));
        let default = Setting::new(DEFAULT_RESERVE_BYTES, Source::Default);
        Ok(key.or(current).or(older).or(own).unwrap_or(default))
    }

    fn resolve_deadline(&self, env: &Environment) -> Result<Setting<u64>, SettingsError> {
        let variable = env.number(DEADLINE_VAR, DEADLINE_RANGE_MS)?;
        let Some(ms) = self.deadline_ms else {
            return Ok(variable.unwrap_or(Setting::new(DEFAULT_DEADLINE_MS, Source::Default)));
        };
        number(DEADLINE_KEY, &ms.to_string(), DEADLINE_RANGE_MS)?;
        Ok(Setting::new(ms, Source::Key(DEADLINE_KEY)))
    }

    fn resolve_lock_dir(&self, env: &Environment) -> Result<Setting<PathBuf>, SettingsError> {
        let variable = |name| env.get(name).filter(|dir| !dir.is_empty()).map(Path::new);
        let from_variable = |name| Some((variable(name)?.into(), Source::Environment(name)));
        let under_home = |name| {
            let dir = variable(name)?.join(".awc/sqlite-volume-locks");
            Some((dir, Source::Environment(name)))
        };
        let (path, origin) = (self.lock_dir.clone())
            .filter(|dir| !dir.as_os_str().is_empty())
            .map(|dir| (dir, Source::Key(LOCK_DIR_KEY)))
            .or_else(|| from_variable(LOCK_DIR_VAR))
            .or_else(|| HOME_VARS.into_iter().find_map(under_home))
            .ok_or(SettingsError::NoLockDir)?;
        if path.is_relative() {
            return Err(SettingsError::RelativeLockDir { path, origin });
        }
        Ok(Setting::new(path, origin))
    }
}
