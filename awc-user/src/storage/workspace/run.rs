//! Letting a process into a workspace. Only the process that asks is ever moved.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::MutexGuard;

use super::{Error, TURN_WAIT, Workspace, Workspaces, cgroups::Cgroups};
use crate::{storage::store::Name, tenant::TenantId};
use awc_sys::{
    cgroup::Hierarchy,
    mounts::{Mount, MountTable},
    peer::Peer,
    task::Task,
};

const KNOCK: Duration = Duration::from_millis(10);

/// The workspace's turn, or the door of the checkpoint that has it.
type Right<'a> = (Option<MutexGuard<'a, ()>>, Option<MutexGuard<'a, bool>>);

impl Workspace {
    fn wait_at_door(&self) -> Result<Right<'_>, Error> {
        let started = Instant::now();
        while started.elapsed() < TURN_WAIT {
            if let Some(door) = self.door.try_lock().filter(|is_ajar| **is_ajar) {
                return Ok((None, Some(door)));
            }
            if let Some(turn) = self.turn.try_lock_for(KNOCK) {
                return Ok((Some(self.unless_deleted(turn)?), None));
            }
        }
        Err(Error::Occupied(self.name.clone()))
    }
}

impl Workspaces {
    /// Moves the caller into a cgroup of the workspace. Returns where that is mounted.
    pub(crate) fn enter(
        &self,
        tenant: &TenantId,
        name: &Name,
        peer: &Peer,
    ) -> Result<Mount, Error> {
        let workspace = self.find(tenant, name)?;
        let _right = workspace.wait_at_door()?;
        let id = workspace.record()?.id;
        if workspace.state.lock().awaits_recovery() {
            self.recover(&workspace)?;
        }
        let (table, source) = (MountTable::read()?, id.source());
        let mount = table.overlays(&source).next();
        let mount = mount.ok_or_else(|| Error::NotMounted(name.clone()))?;
        let task = Task::of(peer).map_err(Error::Caller)?;
        let made = self
            .cgroups()
            .and_then(|cgroups| cgroups.enter(&task, peer.uid == 0, tenant, id))
            .map_err(Error::Cgroup)?;
        if let Some(cgroup) = made {
            self.containment.joined(tenant, cgroup);
        }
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
