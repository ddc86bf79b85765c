//! Which project ids a tenant's uppers carry. Everything here blocks while the disk hangs.
//!
//! A tenant's id is recorded as the project of an empty file, `projects/<tenant>`. The kernel counts
//! that file, so the id stays in use while the tenant has no upper, and no other tenant or daemon on
//! the volume takes it.
//!
//! Earlier versions kept no record, and derived the id from the inode number of the tenant's
//! directory. On a large volume that can give two tenants one id. Uppers keep the id that they were
//! made with: a symlink cannot be given another, and could then no longer be renamed.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind},
    iter,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::tenant::TenantId;
use awc_sys::project;

/// Ids below this are left to the operator. The daemon uses this many from there on.
const FIRST_ID: u32 = 1 << 30;
/// Ids tried for one tenant. All but the first are random, so nearly every one of them is free.
const ATTEMPTS: usize = 64;

/// The projects that one tenant has files in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Ids {
    /// New uppers get this one. The tenant has none until its first new upper.
    pub recorded: Option<u32>,
    /// The id that earlier versions derived, for as long as one of its uppers carries that.
    pub derived: Option<u32>,
}

impl Ids {
    /// Each of them once.
    pub(super) fn all(self) -> impl Iterator<Item = u32> {
        let other = self.derived.filter(|&id| Some(id) != self.recorded);
        self.recorded.into_iter().chain(other)
    }
}

pub(super) struct Records {
    pub state_dir: PathBuf,
}

impl Records {
    /// Where the workspaces' layout keeps a tenant's uppers.
    pub(super) fn homes(&self, tenant: &TenantId) -> PathBuf {
        self.state_dir.join("workspaces").join(tenant.as_str())
    }

    fn directory(&self) -> PathBuf {
        self.state_dir.join("projects")
    }

    /// Every tenant that has had a workspace.
    pub(super) fn tenants(&self) -> io::Result<Vec<TenantId>> {
        let paths = children(&self.state_dir.join("workspaces"))?.into_iter();
        let tenants = paths.filter_map(|path| path.file_name()?.to_str()?.parse().ok());
        Ok(tenants.collect())
    }

    pub(super) fn recorded(&self, tenant: &TenantId) -> io::Result<Option<u32>> {
        let id = project_at(&self.directory().join(tenant.as_str()))?;
        // After a crash the file may still be in the project that it inherited.
        let inherited = project_at(&self.directory())?;
        Ok(id.filter(|&id| id >= FIRST_ID && Some(id) != inherited))
    }

    pub(super) fn derived(&self, tenant: &TenantId) -> io::Result<Option<u32>> {
        for home in children(&self.homes(tenant))? {
            // Not `upper`, whose owner can change its project.
            let id = project_at(&home.join("work"))?;
            if id == Some(self.derive(tenant)?) {
                return Ok(id);
            }
        }
        Ok(None)
    }

    fn derive(&self, tenant: &TenantId) -> io::Result<u32> {
        Ok(id_from(self.homes(tenant).metadata()?.ino()))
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
        // The derived id comes first, so that an earlier version would still find the right project.
        for id in iter::once(self.derive(tenant)).chain(random).take(ATTEMPTS) {
            let id = id?;
            let before = project::usage(&record, id)?;
            if is_taken(id) || before.inodes > 0 || !unset.contains(&before.limits()) {
                continue;
            }
            project::assign(&record, id)?;
            // Another daemon on the volume may have found it free at the same time.
            if project::usage(&record, id)?.inodes == 1 {
                return record.sync_all().map(|()| id);
            }
            project::assign(&record, project::of(File::open(self.directory())?)?)?;
        }
        Err(io::Error::other("no free project id was found"))
    }

    fn create(&self, tenant: &TenantId) -> io::Result<File> {
        let directory = self.directory();
        (DirBuilder::new().recursive(true).mode(0o700)).create(&directory)?;
        File::create(directory.join(tenant.as_str()))
    }
}

fn id_from(number: u64) -> u32 {
    FIRST_ID + u32::try_from(number % u64::from(FIRST_ID)).expect("it is below a u32")
}

fn project_at(path: &Path) -> io::Result<Option<u32>> {
    let file = unless_missing(File::open(path))?;
    file.map(project::of).transpose()
}

fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = unless_missing(fs::read_dir(directory))?;
    let entries = entries.into_iter().flatten();
    entries.map(|entry| Ok(entry?.path())).collect()
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
