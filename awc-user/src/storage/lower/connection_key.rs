//! Chooses the FUSE connection that serves a snapshot.
//!
//! overlayfs asks for an xattr at the first lookup of every file, in every mount, and the kernel
//! never caches the reply. Only ENOSYS stops these requests, and it stops them for the whole
//! connection. So a tenant's snapshots that have no xattrs get a connection of their own.

use std::ffi::OsStr;

use awc_snapshot::Manifest;

use crate::tenant::TenantId;

/// No tenant's name has a `+`, so this suffix cannot cause a collision.
const WITH_XATTRS: &str = "+xattrs";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ConnectionKey {
    pub tenant: TenantId,
    pub has_xattrs: bool,
}

impl ConnectionKey {
    pub(super) fn of(tenant: &TenantId, manifest: &Manifest) -> Self {
        Self {
            tenant: tenant.clone(),
            has_xattrs: manifest.may_show_xattrs(),
        }
    }

    /// The name of the connection's mount point.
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
