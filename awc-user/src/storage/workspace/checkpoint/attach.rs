//! Containers' cgroups that a workspace's checkpoints freeze too. An attachment is an xattr on the
//! cgroup, so it outlasts the daemon, needs no disk, and ends with the container.

use std::path::{Component, Path, PathBuf};

use rustix::{fs::XattrFlags, io::Errno};

use crate::{
    storage::{
        store::Name,
        workspace::{Error, Workspace, Workspaces},
    },
    tenant::TenantId,
};
use awc_sys::{
    cgroup::{Hierarchy, descend},
    mounts::MountTable,
};

impl Workspaces {
    /// `cgroup` is a path of the cgroup v2 mount. Returns all that are attached afterwards.
    pub(crate) fn attach(
        &self,
        tenant: &TenantId,
        name: &Name,
        cgroup: &str,
        is_wanted: bool,
    ) -> Result<Vec<String>, Error> {
        let workspace = self.find(tenant, name)?;
        let _turn = workspace.take_turn()?;
        let refuse = |why: &str| Error::Unattachable(cgroup.into(), why.into());
        let path = Path::new(cgroup.trim_start_matches('/'));
        let is_plain = path
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let tenants = self.settings.tenants.get();
        let owners = tenants
            .iter()
            .flat_map(|(name, entry)| entry.cgroups.iter().map(move |subtree| (name, subtree)));
        // Freezing it would freeze whatever is beneath it, and the nearest subtree above decides whose it is.
        let (beneath, above): (Vec<_>, Vec<_>) = owners
            .filter(|(_, subtree)| path.starts_with(subtree) || subtree.starts_with(path))
            .partition(|(_, subtree)| !path.starts_with(subtree));
        let nearest = above
            .into_iter()
            .max_by_key(|(_, subtree)| subtree.components().count());
        let is_own = nearest.is_some()
            && nearest
                .iter()
                .chain(&beneath)
                .all(|(owner, _)| *owner == tenant);
        if !is_plain || !is_own || self.freezable(tenant).is_empty() {
            return Err(Error::NotFreezable(cgroup.into()));
        }
        let hierarchy = Hierarchy::open(&MountTable::read()?).map_err(|why| refuse(&why))?;
        if hierarchy.own().is_some_and(|own| own.starts_with(path)) {
            return Err(refuse("awcd runs in it; name the container's own cgroup"));
        }
        let (directory, mark) = (hierarchy.directory(path), mark(&workspace)?);
        let changed = match is_wanted {
            true => rustix::fs::setxattr(directory.join("."), mark, b"1", XattrFlags::empty()),
            false => rustix::fs::removexattr(directory, mark),
        };
        match changed {
            Ok(()) | Err(Errno::NODATA) => {}
            Err(error) => {
                return Err(refuse(&format!(
                    "{error}; name a cgroup that exists, as /proc/PID/cgroup shows it"
                )));
            }
        }
        let attached = self.attached(&workspace)?.into_iter();
        Ok(attached.map(|path| path.to_string_lossy().into()).collect())
    }

    /// Their directories. Only those that the config still lets the daemon freeze.
    pub(super) fn attached(&self, workspace: &Workspace) -> Result<Vec<PathBuf>, Error> {
        let (subtrees, mark) = (self.freezable(&workspace.tenant), mark(workspace)?);
        if subtrees.is_empty() {
            return Ok(Vec::new());
        }
        let cgroups = self.cgroups().map_err(Error::Freeze)?;
        let mut found: Vec<_> = subtrees
            .iter()
            .flat_map(|subtree| descend(&cgroups.directory(subtree)))
            .collect();
        found.retain(|directory| rustix::fs::getxattr(directory, &mark, &mut [0; 1]).is_ok());
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    /// For a workspace that is being deleted. A mark that stays means nothing.
    pub(in crate::storage::workspace) fn detach_all(&self, workspace: &Workspace) {
        if let (Ok(attached), Ok(mark)) = (self.attached(workspace), mark(workspace)) {
            for directory in attached {
                let _ = rustix::fs::removexattr(directory, &mark);
            }
        }
    }

    fn freezable(&self, tenant: &TenantId) -> Vec<PathBuf> {
        let entry = self.settings.entry(tenant).filter(|entry| entry.freeze);
        entry.map_or_else(Vec::new, |entry| entry.cgroups)
    }
}

fn mark(workspace: &Workspace) -> Result<String, Error> {
    Ok(format!("trusted.awc.attached.{}", workspace.record()?.id))
}
