//! `awc run`: lets a process into a workspace. Only the process that asks is ever moved.

use awc_sys::{
    mounts::{Mount, MountTable},
    peer::Peer,
    task::Task,
};

use super::{Error, Workspaces};
use crate::{storage::store::Name, tenant::TenantId};

impl Workspaces {
    /// Moves the caller into a cgroup of the workspace, and returns the workspace's mount.
    pub(crate) fn enter(
        &self,
        tenant: &TenantId,
        name: &Name,
        peer: &Peer,
    ) -> Result<Mount, Error> {
        let workspace = self.table.find(tenant, name)?;
        let _lock = workspace.lock_for_run()?;
        let id = workspace.record()?.id;
        self.recover_if_lost(&workspace)?;
        let (table, source) = (MountTable::read()?, id.source());
        let mount = table.overlays(&source).next();
        let mount = mount.ok_or_else(|| Error::NotMounted(name.clone()))?;
        let task = Task::of(peer).map_err(Error::Caller)?;
        let cgroups = self.cgroups.start().map_err(Error::Cgroup)?;
        let created = cgroups.enter(&task, peer.uid == 0, tenant, id);
        if let Some(cgroup) = created.map_err(Error::Cgroup)? {
            self.containment.add_command_cgroup(tenant, cgroup);
        }
        Ok(mount.clone())
    }
}
