//! Which connection serves a snapshot.
//!
//! overlayfs asks for an xattr at the first lookup of every file, in every mount, and the kernel never
//! keeps the answer. Only ENOSYS stops it asking, and that holds for the whole connection. So a
//! tenant's snapshots that have no xattr get a connection of their own.

use std::ffi::OsStr;

use crate::tenant::TenantId;
use awc_snapshot::Manifest;

/// No tenant's name has a `+`.
const WITH_XATTRS: &str = "+xattrs";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Port {
    pub tenant: TenantId,
    pub has_xattrs: bool,
}

impl Port {
    pub(super) fn of(tenant: &TenantId, manifest: &Manifest) -> Self {
        Self {
            tenant: tenant.clone(),
            has_xattrs: manifest.may_show_xattrs(),
        }
    }

    /// The name of its mount point.
    pub(super) fn name(&self) -> String {
        let suffix = if self.has_xattrs { WITH_XATTRS } else { "" };
        format!("{}{suffix}", self.tenant)
    }

    pub(super) fn named(name: &OsStr) -> Option<Self> {
        let name = name.to_str()?;
        let stem = name.strip_suffix(WITH_XATTRS);
        Some(Self {
            tenant: stem.unwrap_or(name).parse().ok()?,
            has_xattrs: stem.is_some(),
        })
    }
}
