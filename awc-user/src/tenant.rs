//! The validated name of a tenant, which can call the API and own snapshots and workspaces.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

const MAX_BYTES: usize = 64;
/// The tenant for I/O whose real tenant has no row in the usage table, or no known name.
pub(crate) const OTHER: &str = "_other";

/// Safe as a path component and in a store key. A leading `_` is reserved for the daemon's rows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TenantId(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a tenant name; use 1 to {MAX_BYTES} ASCII letters, digits, `.`, `_` and `-`, starting with a letter or digit"
)]
pub(crate) struct InvalidTenant(String);

impl TenantId {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for TenantId {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl FromStr for TenantId {
    type Err = InvalidTenant;

    fn from_str(name: &str) -> Result<Self, InvalidTenant> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
        match starts_well && name.len() <= MAX_BYTES && name.chars().all(allowed) {
            true => Ok(Self(name.into())),
            false => Err(InvalidTenant(name.into())),
        }
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
