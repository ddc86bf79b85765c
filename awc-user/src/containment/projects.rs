//! Project quotas on the state volume: one project for each tenant, holding all of its uppers.
//! Everything here blocks while the disk hangs.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{Both, Resource, Settings};
use crate::{sys::project, tenant::TenantId};

/// Ids below this are left to the operator.
const FIRST_ID: u32 = 1 << 30;

pub(super) struct Projects {
    state_dir: PathBuf,
    are_enforced: AtomicBool,
}

/// What the kernel is to allow one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Quota {
    limits: Both<Option<u64>>,
    /// No more bytes than it has now, give or take a trifle.
    pub is_capped: bool,
}

impl Quota {
    pub(super) fn of(tenant: &TenantId, settings: &Settings, is_emergency: bool) -> Self {
        let limit = |resource| Some(settings.limits(tenant)[resource].as_ref()?.most);
        match settings.dry_run {
            true => Self::default(),
            false => Self {
                limits: Both::each(limit),
                is_capped: is_emergency,
            },
        }
    }
}

impl Projects {
    pub(super) fn new(state_dir: PathBuf) -> Self {
        Self {
            state_dir,
            are_enforced: false.into(),
        }
    }

    /// Where the workspaces' layout keeps a tenant's uppers.
    pub(super) fn homes(&self, tenant: &TenantId) -> PathBuf {
        self.state_dir.join("workspaces").join(tenant.as_str())
    }

    /// As of the last look. It does not block.
    pub(super) fn are_enforced(&self) -> bool {
        self.are_enforced.load(Relaxed)
    }

    pub(super) fn look(&self) -> bool {
        let nearest = self
            .state_dir
            .ancestors()
            .find_map(|path| File::open(path).ok());
        let are_enforced = nearest.is_some_and(project::are_enforced);
        self.are_enforced.store(are_enforced, Relaxed);
        are_enforced
    }

    /// Puts a new workspace's empty directories in the tenant's project. Its records stay outside,
    /// so that a tenant at its limit can still checkpoint and unmount.
    pub(super) fn adopt(&self, tenant: &TenantId, home: &Path) -> io::Result<()> {
        if let Some((_, id)) = self.project(tenant)? {
            for layer in ["upper", "work"] {
                project::assign(File::open(home.join(layer))?, id)?;
            }
        }
        Ok(())
    }

    pub(super) fn set(&self, tenant: &TenantId, quota: Quota) -> io::Result<()> {
        let Some((volume, id)) = self.project(tenant)? else {
            return Ok(());
        };
        let mut bytes = quota.limits.bytes;
        if quota.is_capped {
            let cap = project::usage(&volume, id)?.bytes + Resource::Bytes.trifle();
            bytes = Some(bytes.map_or(cap, |limit| limit.min(cap)));
        }
        project::limit(volume, id, bytes, quota.limits.inodes)
    }

    /// By the kernel's count, which is zero without project quotas.
    pub(super) fn usage(&self, tenant: &TenantId) -> io::Result<Both<u64>> {
        let Some((volume, id)) = self.project(tenant)? else {
            return Ok(Both::default());
        };
        let usage = project::usage(volume, id)?;
        Ok(Both {
            bytes: usage.bytes,
            inodes: usage.inodes,
        })
    }

    /// The id follows from the inode of the tenant's directory, so it needs no record, and no other
    /// tenant or daemon on the filesystem has it.
    fn project(&self, tenant: &TenantId) -> io::Result<Option<(File, u32)>> {
        if !self.are_enforced() {
            return Ok(None);
        }
        let homes = match File::open(self.homes(tenant)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            homes => homes?,
        };
        let offset = homes.metadata()?.ino() % u64::from(FIRST_ID);
        Ok(Some((
            homes,
            FIRST_ID + u32::try_from(offset).map_err(io::Error::other)?,
        )))
    }
}
