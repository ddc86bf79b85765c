//! `mount --name`: which upper a workspace goes on with.
//!
//! An upper with unsaved changes goes on only if the head has not moved. Any other gives way to an
//! empty one on the head, and is deleted only once the store has been seen to hold all of it.

use std::sync::Arc;

use super::{Error, Request, Summary, Workspace, Workspaces, cleanup::Fate};
use crate::storage::store::{Entry, Lease, LeaseError, Origin, StoreError};
use awc_sys::mounts::MountTable;

impl Workspaces {
    /// Mounts a workspace that exists, here or in the store. If it is mounted as asked, says where.
    pub(crate) fn resume(&self, request: &Request) -> Result<Summary, Error> {
        let Request { tenant, name, .. } = request;
        match self
            .find(tenant, name)
            .and_then(|workspace| self.resume_here(&workspace, request))
        {
            Ok(Some(mounted)) => return Ok(mounted),
            Ok(None) | Err(Error::Missing(_)) => {}
            Err(error) => return Err(error),
        }
        self.finish_cleanups_of(tenant, name)?;
        let head = self.runtime.block_on(async {
            let chain = self.repository.tenant_store(tenant).await?.chain(name);
            let last = chain.live().await?;
            if !request.read_only {
                chain.check_free(last).await?;
            }
            Ok::<_, StoreError>(last.head())
        })?;
        let head = head.ok_or_else(|| Error::Missing(name.clone()))?;
        self.make(&head.to_string(), Origin::Head, request)
    }

    /// `None` if its upper has made way for a new one.
    fn resume_here(
        &self,
        workspace: &Arc<Workspace>,
        request: &Request,
    ) -> Result<Option<Summary>, Error> {
        let _turn = workspace.take_turn()?;
        if workspace.home.is_condemned() {
            return Err(Error::Condemned(request.name.clone()));
        }
        let record = workspace.record()?;
        let (intent, awaits_recovery) = {
            let state = workspace.state.lock();
            (state.intent.clone(), state.awaits_recovery())
        };
        if let Some(intent) = intent {
            if awaits_recovery {
                self.recover(workspace)?;
            }
            let summary = self.summarise(workspace, &MountTable::read()?);
            if summary.path.is_some() {
                return match request.at.is_none() && intent.read_only == request.read_only {
                    true => Ok(Some(summary)),
                    false => Err(Error::MountedOtherwise(request.name.clone())),
                };
            }
        }
        let place = self.place(request, record.uid)?;
        if workspace.state.lock().slot.is_some() {
            self.release(workspace)?;
        }
        // Before the reserve is checked, since this may free the space.
        if !request.read_only && self.make_way(workspace)? {
            return Ok(None);
        }
        self.check_reserve(request)?;
        let slot = self.quotas.mount(&request.tenant)?;
        let snapshot = self.reopen(workspace)?;
        let lease = self.lease(workspace)?;
        self.pin_if_new(workspace, &lease)?;
        if !request.read_only {
            self.finish_cleanups_of(&request.tenant, &request.name)?;
            let taken = self.runtime.block_on(lease.take());
            taken.inspect_err(|_| self.let_go(workspace))?;
        }
        workspace.state.lock().slot = Some(slot);
        self.begin(workspace, snapshot, place, request.read_only)
            .map(Some)
    }

    /// A crash may have come between the record and the pin.
    pub(super) fn pin_if_new(&self, workspace: &Workspace, lease: &Lease) -> Result<(), Error> {
        if workspace.home.was_never_mounted() {
            let pin = |origin| self.runtime.block_on(lease.pin(origin));
            pin(Origin::Snapshot).or_else(|error| pin(Origin::Head).map_err(|_| error))?;
        }
        Ok(())
    }

    /// Deletes the upper if it adds nothing to the store, and an empty one would not be the same.
    fn make_way(&self, workspace: &Arc<Workspace>) -> Result<bool, Error> {
        let (lease, record) = (self.lease(workspace)?, workspace.record()?);
        self.runtime.block_on(lease.check_store())?;
        let last = match self.runtime.block_on(lease.chain().live()) {
            Err(StoreError::Lease(LeaseError::Unknown(_))) => return Ok(false),
            last => last?,
        };
        if last.head() == Some(record.snapshot()) && !workspace.home.has_changes(record)? {
            return Ok(false);
        }
        if last.holder() != record.token() {
            self.runtime.block_on(lease.chain().check_free(last))?;
        }
        if self.is_saved_aside(workspace, &last)? {
            return Ok(false);
        }
        match self.delete(workspace, false, Fate::Stays) {
            Err(Error::Unsaved(_) | Error::CheckpointLost(..)) => Ok(false),
            deleted => deleted.map(|_| true),
        }
    }

    /// Saved under another name only, its changes are not in the head, and should go on.
    pub(super) fn is_saved_aside(
        &self,
        workspace: &Workspace,
        last: &Entry,
    ) -> Result<bool, Error> {
        let saved = self.saved_as(workspace)?;
        Ok(saved.is_some_and(|saved| last.head() != Some(saved))
            && self.lease(workspace)?.follows(last))
    }
}
