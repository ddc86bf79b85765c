//! Which project ids a tenant's uppers carry. Everything here blocks while the disk hangs.
//!
//! A tenant's id is recorded as the project of an empty file, `projects/<tenant>`. The kernel
//! counts that file, so the id stays in use while the tenant has no upper, and no other tenant or
//! daemon on the volume takes it.
//!
//! Earlier versions kept no record, and derived a *legacy* id from the inode number of the tenant's
//! directory. On a large volume that can give two tenants one id. Uppers keep the id that they were
//! made with: a symlink cannot be given another, and could then no longer be renamed.

use std::{
    fs::{DirBuilder, File},
    io, iter,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use awc_sys::project;

use crate::{
    disks::containment::{Layer, UpperDirectories, unless_gone},
    tenant::TenantId,
};

/// The daemon uses the ids from this one up to twice this. Lower ids are left to the operator.
const FIRST_ID: u32 = 1 << 30;
/// How many ids are tried for one tenant. All but the first are random, so nearly all are free.
const ATTEMPTS: usize = 64;

/// The projects that one tenant has files in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct ProjectIds {
    /// The id that new uppers get. The tenant has none until its first new upper.
    pub recorded: Option<u32>,
    /// The id that earlier versions derived, for as long as one of the tenant's uppers carries it.
    pub legacy: Option<u32>,
}

impl ProjectIds {
    pub(super) fn distinct(self) -> impl Iterator<Item = u32> {
        let other = self.legacy.filter(|&id| Some(id) != self.recorded);
        self.recorded.into_iter().chain(other)
    }
}

pub(super) struct IdRecords {
    pub directory: PathBuf,
    pub uppers: Arc<dyn UpperDirectories>,
}

impl IdRecords {
    pub(super) fn recorded(&self, tenant: &TenantId) -> io::Result<Option<u32>> {
        let id = project_at(&self.directory.join(tenant.as_str()))?;
        // After a crash the file may still be in the project that it inherited.
        let inherited = project_at(&self.directory)?;
        Ok(id.filter(|&id| id >= FIRST_ID && Some(id) != inherited))
    }

    /// Reads only the `Work` layers, since a tenant can change the project of an `Upper` layer.
    pub(super) fn legacy(&self, tenant: &TenantId) -> io::Result<Option<u32>> {
        let mut ids = Vec::new();
        self.uppers.visit_layers(tenant, &mut |layer, directory| {
            if layer == Layer::Work {
                ids.push(project::of(directory)?);
            }
            Ok(())
        })?;
        if ids.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.derive(tenant)?).filter(|id| ids.contains(id)))
    }

    fn derive(&self, tenant: &TenantId) -> io::Result<u32> {
        self.uppers.tenant_inode(tenant).map(id_from)
    }

    /// Records `id`, which the tenant's uppers carry already, as the tenant's.
    pub(super) fn keep(&self, tenant: &TenantId, id: u32) -> io::Result<u32> {
        let record = self.create(tenant)?;
        project::assign(&record, id)?;
        record.sync_all().map(|()| id)
    }

    /// Records an id that has no files and no limits on the volume, and that is not `is_taken`.
    pub(super) fn allocate(
        &self,
        tenant: &TenantId,
        is_taken: impl Fn(u32) -> bool,
    ) -> io::Result<u32> {
        let record = self.create(tenant)?;
        // XFS gives every project the limits of project 0, unless it has its own.
        let unset = [(0, 0), project::usage(&record, 0)?.limits()];
        let random = iter::repeat_with(|| getrandom::u64().map(id_from).map_err(io::Error::other));
        // The legacy id comes first, so that an earlier version would still find the right project.
        for id in iter::once(self.derive(tenant)).chain(random).take(ATTEMPTS) {
            let id = id?;
            let before = project::usage(&record, id)?;
            if is_taken(id) || before.inodes > 0 || !unset.contains(&before.limits()) {
                continue;
            }
            project::assign(&record, id)?;
            // Another daemon on the volume may have found the same id free at the same time.
            if project::usage(&record, id)?.inodes == 1 {
                return record.sync_all().map(|()| id);
            }
            project::assign(&record, project::of(File::open(&self.directory)?)?)?;
        }
        Err(io::Error::other("no free project id was found"))
    }

    fn create(&self, tenant: &TenantId) -> io::Result<File> {
        (DirBuilder::new().recursive(true).mode(0o700)).create(&self.directory)?;
        File::create(self.directory.join(tenant.as_str()))
    }
}

fn id_from(number: u64) -> u32 {
    FIRST_ID + u32::try_from(number % u64::from(FIRST_ID)).expect("it is below a u32")
}

fn project_at(path: &Path) -> io::Result<Option<u32>> {
    let file = unless_gone(File::open(path))?;
    file.map(project::of).transpose()
}
