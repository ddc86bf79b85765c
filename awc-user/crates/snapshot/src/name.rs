//! Validated names. No name can hold a path separator or lead out of its directory.

use std::{fmt, str::FromStr, sync::Arc};

use crate::SnapshotId;

const MAX_NAME_BYTES: usize = 128;

/// The name of a snapshot or a workspace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a valid name; use 1 to {MAX_NAME_BYTES} ASCII letters, digits, `.`, `_` and `-`, starting with a letter or digit, that do not spell a snapshot id"
)]
pub struct InvalidName(String);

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
