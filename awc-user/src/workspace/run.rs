//! Letting a process into a workspace. Only the process that asks is ever moved.

use std::{io, sync::Arc};

use super::{Error, Workspaces, cgroups::Cgroups};
use crate::{
    store::Name,
    sys::{
        cgroup::Hierarchy,
        mounts::{Mount, MountTable},
        peer::Peer,
        task::Task,
    },
    tenant::TenantId,
};

impl Workspaces {
    /// Moves the caller into a cgroup of the workspace. Returns where that is mounted.
    pub(crate) fn enter(
        &self,
        tenant: &TenantId,
        name: &Name,
        peer: &Peer,
    ) -> Result<Mount, Error> {
        let workspace = self.find(tenant, name)?;
        let _turn = workspace.take_turn()?;
        let id = workspace.record()?.id;
        if workspace.state.lock().awaits_recovery() {
            self.recover(&workspace)?;
        }
        let (table, source) = (MountTable::read()?, id.source());
        let mount = table.overlays(&source).next();
        let mount = mount.ok_or_else(|| Error::NotMounted(name.clone()))?;
        let task = Task::of(peer).map_err(Error::Caller)?;
        self.cgroups()
            .and_then(|cgroups| cgroups.enter(&task, peer.uid == 0, tenant, id))
            .map_err(Error::Cgroup)?;
        Ok(mount.clone())
    }

    pub(super) fn cgroups(&self) -> io::Result<Arc<Cgroups>> {
        let mut cgroups = self.cgroups.lock();
        if let Some(cgroups) = &*cgroups {
            return Ok(cgroups.clone());
        }
        let hierarchy = Hierarchy::open(&MountTable::read()?).map_err(io::Error::other)?;
        let (state_dir, observer) = (&self.layout.state_dir, self.observer.clone());
        let started = Cgroups::start(hierarchy, &self.settings, state_dir, observer)?;
        Ok(cgroups.insert(started).clone())
    }
}
