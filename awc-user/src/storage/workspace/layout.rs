//! The workspaces' share of the state directory. Nothing is made before the first mount.
//!
//! ```text
//! workspaces/<tenant>/<name>/   root only: see `home`
//! mounts/<tenant>/<id>/         root's, with an ACL that lets the tenant's users in
//! ```

use std::{
    fs::{self, DirBuilder, File, FileType, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    str::FromStr,
};

use parking_lot::Mutex;

use super::{
    home::{Home, make_private, sync, unless_missing},
    record::WorkspaceId,
};
use crate::{storage::store::Name, tenant::TenantId};
use awc_sys::tree;

pub(super) struct Layout {
    /// Without symlinks, as the mount table would show it.
    pub state_dir: PathBuf,
    /// Nobody builds on a directory that is not durable yet.
    making: Mutex<()>,
}

impl Layout {
    pub(super) fn new(state_dir: &Path) -> io::Result<Self> {
        Ok(Self {
            state_dir: state_dir.canonicalize()?,
            making: Mutex::new(()),
        })
    }

    pub(super) fn home(&self, tenant: &TenantId, name: &Name) -> Home {
        Home(self.homes(tenant).join(name.to_string()))
    }

    pub(super) fn all(&self) -> io::Result<Vec<(TenantId, Name)>> {
        self.entries(FileType::is_dir)
    }

    /// The files beside the workspaces.
    pub(super) fn files<T: FromStr>(&self) -> io::Result<Vec<(TenantId, T)>> {
        self.entries(FileType::is_file)
    }

    fn entries<T: FromStr>(&self, kind: fn(&FileType) -> bool) -> io::Result<Vec<(TenantId, T)>> {
        let mut all = Vec::new();
        for tenant in names::<TenantId>(&self.state_dir.join("workspaces"), FileType::is_dir)? {
            let names = names(&self.homes(&tenant), kind)?.into_iter();
            all.extend(names.map(|name| (tenant.clone(), name)));
        }
        Ok(all)
    }

    pub(super) fn was_used(&self) -> bool {
        self.state_dir.join("workspaces").exists()
    }

    pub(super) fn make_room_for(&self, tenant: &TenantId) -> io::Result<()> {
        let (homes, _making) = (self.homes(tenant), self.making.lock());
        if !homes.exists() {
            (DirBuilder::new().recursive(true).mode(0o700)).create(&homes)?;
            homes.ancestors().skip(1).take(2).try_for_each(sync)?;
        }
        Ok(())
    }

    /// Where a workspace is mounted unless its tenant says otherwise.
    pub(super) fn mount_point(&self, tenant: &TenantId, id: WorkspaceId) -> PathBuf {
        self.state_dir.join(format!("mounts/{tenant}/{id}"))
    }

    /// Makes the mount point, where only `users` can reach it.
    pub(super) fn open_mount_point(
        &self,
        tenant: &TenantId,
        id: WorkspaceId,
        users: &[u32],
    ) -> io::Result<File> {
        let ensure = |directory: &Path| match make_private(directory) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => File::open(directory),
        };
        let mounts = self.state_dir.join("mounts");
        ensure(&mounts)?.set_permissions(Permissions::from_mode(0o711))?;
        tree::admit_only(ensure(&mounts.join(tenant.as_str()))?, users)?;
        ensure(&self.mount_point(tenant, id))
    }

    pub(super) fn homes(&self, tenant: &TenantId) -> PathBuf {
        self.state_dir.join("workspaces").join(tenant.as_str())
    }
}

/// The entries of one kind whose names are valid. Whatever else is there is not ours, and is left.
fn names<T: FromStr>(directory: &Path, kind: fn(&FileType) -> bool) -> io::Result<Vec<T>> {
    let mut names = Vec::new();
    for entry in unless_missing(fs::read_dir(directory).map(Some))?
        .into_iter()
        .flatten()
    {
        let entry = entry?;
        if kind(&entry.file_type()?) {
            names.extend(
                entry
                    .file_name()
                    .to_str()
                    .and_then(|name| name.parse().ok()),
            );
        }
    }
    Ok(names)
}
