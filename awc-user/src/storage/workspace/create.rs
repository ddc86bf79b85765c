//! Making a workspace's upper on this host. Its record is durable before anybody can write in it.

use std::{
    io::{self, ErrorKind},
    sync::{Arc, OnceLock},
};

use awc_snapshot::Snapshot;
use awc_sys::peer::Peer;
use nix::unistd::{Uid, User};

use super::{
    Error, Lifecycle, MountRequest, Record, Remembered, Requester, Trigger, Workspace,
    WorkspaceDir, WorkspaceSummary, Workspaces,
    directory::{BaseSnapshot, make_private},
    mount_target::{MountTarget, Placement},
    new_upper::{Base, NewUpper},
};
use crate::{
    disks::observe::user_tenant,
    storage::{
        lower::{Owner, Owners},
        repository::Blocks,
    },
    tenant::TenantId,
};

/// What a new upper is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Creation {
    Mount,
    /// A rollback has deleted a mounted upper, so the new mount takes no more than the old one had.
    Replacement,
    /// A rollback needs an upper, but no mount and no lease.
    Unmounted,
}

impl Workspaces {
    /// Creates and mounts a new workspace on `snapshot`, which is a name or an id.
    pub(crate) fn create(
        &self,
        snapshot: &str,
        request: &MountRequest,
    ) -> Result<WorkspaceSummary, Error> {
        let base = Base::Snapshot(snapshot);
        let is_rootfs = request.options.rootfs == Some(true);
        self.create_upper(
            base,
            request,
            Remembered::default(),
            Creation::Mount,
            is_rootfs,
        )
    }

    /// Nothing is mounted before the base's pin counts and, for writing, the lease is held.
    pub(super) fn create_upper(
        &self,
        base: Base<'_>,
        request: &MountRequest,
        remembered: Remembered,
        creation: Creation,
        is_rootfs: bool,
    ) -> Result<WorkspaceSummary, Error> {
        let (tenant, name, read_only) = (&request.tenant, &request.name, request.read_only);
        Requester::of(&request.peer).check(name, is_rootfs)?;
        check_can_mount()?;
        if self.table.find(tenant, name).is_ok() {
            return Err(Error::Exists(name.clone()));
        }
        let owners = match is_rootfs {
            true => Owners::Stored,
            false => Owners::One(self.owner(tenant, &request.peer)?),
        };
        let find = |at| MountTarget::find_again(at, &self.layout.state_dir)?.suitable_for(owners);
        let placement = match creation {
            Creation::Mount => self.place(request, &remembered, owners)?,
            Creation::Replacement => Placement::or_default_path(remembered.at.as_ref().map(find)),
            Creation::Unmounted => Placement::default(),
        };
        if !read_only && creation == Creation::Mount {
            self.repository.state_reserve().check()?;
        }
        let workspace_quota = self.quotas.claim_workspace(tenant)?;
        let mount_quota = match creation {
            Creation::Mount => Some(self.quotas.claim_mount(tenant)?),
            Creation::Replacement => Some(self.quotas.count_mount(tenant)),
            Creation::Unmounted => None,
        };
        let takes_lease = !read_only && mount_quota.is_some();
        let _expected = mount_quota.is_some().then(|| self.lowers.expect_attach());
        self.cleanups.finish_for(tenant, name)?;
        let (upper, snapshot, pin) = self.begin_upper(request, base, is_rootfs, takes_lease)?;

        let mut taking = None;
        let finish = || {
            pin.wait(&self.runtimes)?;
            // The upper's files are made while the lease record is on its way.
            let (lease, origin) = (upper.lease.clone(), base.origin());
            let take = async move { lease.take_first(origin).await };
            taking = takes_lease.then(|| self.runtimes.main.spawn(take));
            self.finish_upper(&upper, &snapshot, request, owners, remembered)
        };
        let finished = match mount_quota {
            Some(_) => (self.lowers).connect_during((tenant, &snapshot, owners), finish),
            None => finish(),
        };
        // Every path calls this before it deletes anything, or the lease could be taken after that.
        let wait_for_lease = || match taking {
            Some(task) => Ok(Some(
                self.runtimes.block_on(task).map_err(io::Error::from)??,
            )),
            None => Ok::<_, Error>(None),
        };
        let workspace = match finished {
            Ok(workspace) => workspace,
            Err(error) => {
                drop(wait_for_lease());
                self.abandon(upper);
                return Err(error);
            }
        };
        let _lock = workspace.operation.lock();
        self.add(&workspace, workspace_quota);
        let mounted = (|| {
            let Some(quota) = mount_quota else {
                upper.drop_note()?;
                let remembered = workspace.remembered.lock().clone();
                self.remember(&workspace, remembered)?;
                self.leases.schedule_release(&workspace);
                return Ok(self.summarise_at(&workspace, None));
            };
            let dropped = upper.drop_note().map_err(Error::from);
            let lower = dropped.and_then(|()| self.attach_lower(&workspace, snapshot));
            if let Some(taken) = wait_for_lease()? {
                workspace.remembered.lock().lease_record = Some(taken.number());
            }
            self.mount(&workspace, lower?, placement, request, quota)
        })();
        let failure = Trigger::MountFailed(base.failure_scope());
        mounted.inspect_err(|_| self.delete_after_failed_mount(&workspace, failure))
    }

    /// Gives a new upper its record, once its root's attributes have been read.
    fn finish_upper(
        &self,
        upper: &NewUpper,
        snapshot: &Snapshot<Blocks>,
        request: &MountRequest,
        owners: Owners,
        remembered: Remembered,
    ) -> Result<Arc<Workspace>, Error> {
        let base = (self.runtimes).block_on(BaseSnapshot::of(snapshot, upper.store))?;
        let identify = |record: &mut Record| {
            (record.id, record.created_at) = (upper.id, upper.created_at);
        };
        let mut workspace = self.make_upper(request, &base, owners, remembered, identify)?;
        workspace.lease.opened = OnceLock::from(upper.lease.clone());
        Ok(Arc::new(workspace))
    }

    /// Makes a new upper's empty directory, which keeps other mounts on this host from its name.
    pub(super) fn reserve_dir(&self, request: &MountRequest) -> Result<WorkspaceDir, Error> {
        self.layout.create_tenant_dir(&request.tenant)?;
        let dir = self.layout.workspace_dir(&request.tenant, &request.name);
        make_private(&dir.0).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::Exists(request.name.clone()),
            _ => error.into(),
        })?;
        Ok(dir)
    }

    /// Fills the reserved directory of a new upper, which is not yet in the table. After a failure,
    /// the caller must abandon that directory.
    pub(super) fn make_upper(
        &self,
        request: &MountRequest,
        base: &BaseSnapshot,
        owners: Owners,
        mut remembered: Remembered,
        adjust: impl FnOnce(&mut Record),
    ) -> Result<Workspace, Error> {
        let (tenant, name) = (&request.tenant, &request.name);
        let dir = self.layout.workspace_dir(tenant, name);
        let record = dir.fill(base, owners, |record| {
            record.path_id = remembered.path_id;
            record.exclude = (request.options.or(&remembered.options).exclude).unwrap_or_default();
            adjust(record);
        })?;
        remembered.path_id = Some(record.path_id());
        let key = (tenant.clone(), name.clone());
        let mut workspace = Workspace::new(key, dir, Ok(record), Lifecycle::Unmounted);
        *workspace.remembered.get_mut() = remembered;
        Ok(workspace)
    }

    pub(super) fn delete_after_failed_mount(&self, workspace: &Arc<Workspace>, failure: Trigger) {
        if let Err(error) = self.delete(workspace, failure) {
            let (tenant, name) = (&workspace.tenant, &workspace.name);
            tracing::warn!(%tenant, workspace = %name, %error, "cannot delete the new upper after its mount failed; `awc rm` deletes it");
        }
    }

    /// Chooses a new workspace's user: the caller, or the tenant's user if root acts for a tenant.
    pub(super) fn owner(&self, tenant: &TenantId, peer: &Peer) -> io::Result<Owner> {
        let uid = match self.settings.tenant(tenant) {
            _ if peer.uid != 0 => None,
            Some(settings) => settings.uids.first().copied(),
            None if tenant.as_str() == awc_protocol::OPERATOR => None,
            None => match User::from_name(tenant.as_str())? {
                Some(user) => Some(user.uid.as_raw()),
                None => (tenant.as_str().rsplit('-').next())
                    .and_then(|uid| uid.parse().ok())
                    .filter(|&uid| user_tenant(uid) == tenant.as_str()),
            },
        };
        let Some(uid) = uid else {
            let (uid, gid) = (peer.uid, peer.gid);
            return Ok(Owner { uid, gid });
        };
        let gid = User::from_uid(Uid::from_raw(uid))?.map_or(uid, |user| user.gid.as_raw());
        Ok(Owner { uid, gid })
    }
}

pub(super) fn check_can_mount() -> Result<(), Error> {
    match Uid::effective().is_root() {
        true => Ok(()),
        false => Err(Error::Unavailable("awcd needs root to mount".into())),
    }
}
