//! A checkpoint from its request to its receipt. It holds the workspace's turn throughout, but
//! leaves the door open to commands except while the tenant is frozen.

use std::sync::Arc;

use super::{Order, Receipt, SAVED, SAVING, saved::Saved};
use crate::{
    fault,
    storage::{
        repository::Slot,
        store::{Checkpoint, Lease, Name, RequestKey, Upload},
        workspace::{Error, Workspace, Workspaces},
    },
    tenant::TenantId,
};
use awc_snapshot::SnapshotId;

/// Lets `awc run` in without a turn, until dropped.
struct Ajar<'a>(&'a Workspace);

impl Drop for Ajar<'_> {
    fn drop(&mut self) {
        *self.0.door.lock() = false;
    }
}

impl Workspaces {
    /// Calls `on_start` once it has its turn and its slot.
    pub(crate) fn checkpoint(
        &self,
        tenant: &TenantId,
        name: &Name,
        order: &Order,
        on_start: impl FnOnce(),
    ) -> Result<Receipt, Error> {
        let workspace = self.find(tenant, name)?;
        let _turn = workspace.take_turn()?;
        if workspace.home.is_condemned() {
            return Err(Error::Condemned(name.clone()));
        }
        *workspace.door.lock() = true;
        let _ajar = Ajar(&workspace);
        let lease = self.lease(&workspace)?;
        self.settle_checkpoint(&workspace, true)?;

        let asked = order
            .name
            .as_ref()
            .map(|(name, if_taken)| format!("{name} {if_taken:?}"));
        let key = order.key.as_ref().filter(|_| order.moves_head);
        let key = key.map(|key| RequestKey::new(key, asked.unwrap_or_default().as_bytes()));
        let receipt = match self.repeat(&workspace, &lease, order, key)? {
            Some(receipt) => receipt,
            None => {
                let slot = self
                    .runtime
                    .block_on(self.quotas.checkpoints.take(tenant))?;
                on_start();
                self.save(&workspace, lease, order, key, &slot)?
            }
        };
        tracing::info!(%tenant, workspace = %name, snapshot = receipt.snapshot, "checkpointed");
        Ok(Receipt {
            workspace: name.to_string(),
            name: order.name.as_ref().map(|(name, _)| name.to_string()),
            ..receipt
        })
    }

    /// During a turn: completes or rolls back a checkpoint that was cut short.
    pub(in crate::storage::workspace) fn settle_checkpoint(
        &self,
        workspace: &Workspace,
        is_patient: bool,
    ) -> Result<(), Error> {
        let home = &workspace.home;
        if !home.is_saving()? {
            return Ok(());
        }
        let is_published = match home.checkpoint(SAVING, workspace.record()?)? {
            Some(saving) => {
                let lease = self.lease(workspace)?;
                let asked = lease.was_published(saving.head.snapshot());
                if is_patient {
                    self.runtime.block_on(asked)?
                } else {
                    self.briefly(asked)?
                }
            }
            None => {
                return Err(Error::Damaged {
                    name: workspace.name.clone(),
                    problem: format!(
                        "its file `{SAVING}` cannot be read; `awc export` still saves it"
                    ),
                });
            }
        };
        Ok(home.end_saving(is_published)?)
    }

    /// The snapshot that the upper was last saved as.
    pub(in crate::storage::workspace) fn saved_as(
        &self,
        workspace: &Workspace,
    ) -> Result<Option<SnapshotId>, Error> {
        let Ok(record) = &workspace.record else {
            return Ok(None);
        };
        Ok(workspace
            .home
            .checkpoint(SAVED, record)?
            .map(|saved| saved.head.snapshot()))
    }

    /// The result of an earlier attempt with this key, on any host.
    fn repeat(
        &self,
        workspace: &Workspace,
        lease: &Lease,
        order: &Order,
        key: Option<RequestKey>,
    ) -> Result<Option<Receipt>, Error> {
        if order.key.is_none() {
            return Ok(None);
        }
        let last = workspace
            .home
            .checkpoint(SAVED, workspace.record()?)?
            .map(|saved| saved.head);
        let earlier = match key {
            Some(key) => self.runtime.block_on(lease.earlier(&key))?,
            None => {
                (last.as_ref().filter(|last| last.key == order.key)).map(|last| last.snapshot())
            }
        };
        let Some(snapshot) = earlier else {
            return Ok(None);
        };
        if self.runtime.block_on(lease.is_kept(snapshot))? {
            let manifest = self.runtime.block_on(lease.store().manifest(snapshot))?;
            if let Some(loss) = self.find_loss(&workspace.tenant, &[&manifest])? {
                return Err(Error::CheckpointLost(workspace.name.clone(), loss));
            }
            // That attempt may have ended between the head and the name.
            if let Some((name, if_taken)) = &order.name {
                self.runtime
                    .block_on(lease.store().give_name(name, snapshot, *if_taken))?;
            }
        }
        Ok(Some(Receipt {
            snapshot: snapshot.to_string(),
            point_in_time: last
                .filter(|last| last.snapshot() == snapshot)
                .map(|last| last.point_in_time),
            ..Receipt::default()
        }))
    }

    fn save(
        &self,
        workspace: &Workspace,
        lease: Arc<Lease>,
        order: &Order,
        key: Option<RequestKey>,
        slot: &Slot,
    ) -> Result<Receipt, Error> {
        self.repository.state_reserve().check()?;
        self.pin_if_new(workspace, &lease)?;
        let is_writable =
            (workspace.state.lock().intent.as_ref()).is_some_and(|intent| !intent.read_only);
        // Only a writable mount holds the lease.
        let borrows_lease = order.moves_head && !is_writable;
        if borrows_lease {
            self.runtime.block_on(lease.take())?;
        }
        let saved = self.upload(workspace, lease, order, key, slot);
        if borrows_lease {
            self.let_go(workspace);
            drop(self.release_lease(workspace));
        }
        if saved.is_err() && self.settle_checkpoint(workspace, false).is_err() {
            self.chores.notify_one();
        }
        saved
    }

    fn upload(
        &self,
        workspace: &Workspace,
        lease: Arc<Lease>,
        order: &Order,
        key: Option<RequestKey>,
        slot: &Slot,
    ) -> Result<Receipt, Error> {
        let (home, record) = (&workspace.home, workspace.record()?);
        let last = home.checkpoint(SAVED, record)?.map(Saved::for_proof);
        let parent = last
            .as_ref()
            .map_or(record.snapshot(), |last| last.head.snapshot());
        let is_reusable = last.is_some() && self.runtime.block_on(lease.is_kept(parent))?;
        let checkpoint = Checkpoint {
            lease,
            reused: is_reusable.then_some(parent),
            moves_head: order.moves_head,
            key,
        };
        self.repository
            .with_upload_slot(&workspace.tenant, slot, |admit, check| {
                let admit = &mut |bytes| admit(bytes).inspect(|()| (order.progress)(bytes));
                let upload =
                    Upload::checkpoint(checkpoint, &self.runtime, order.name.clone(), admit)?;
                let (upload, mut saving, receipt) = self.capture(
                    workspace,
                    last.filter(|_| is_reusable),
                    parent,
                    Box::new(upload),
                    check,
                )?;
                saving.head.key = order.key.clone();
                home.begin_saving(&saving)?;
                let (snapshot, stored_bytes) = upload.publish(saving.head.manifest.into())?;
                // It is published, whatever befalls this. Until it is done the upper counts as unsaved.
                if fault::point("published")
                    .and_then(|()| home.end_saving(true))
                    .is_err()
                {
                    self.chores.notify_one();
                }
                Ok(Receipt {
                    snapshot: snapshot.to_string(),
                    stored_bytes,
                    ..receipt
                })
            })
    }
}
