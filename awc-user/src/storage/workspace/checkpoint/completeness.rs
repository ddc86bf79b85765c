//! Whether the store has every pack of a snapshot. A checkpoint builds only on snapshots that are
//! whole, and an upper is deleted only if the snapshot that replaces it is.
//!
//! A pack counts as there if it has its length. Only `awc verify` reads its bytes.

use super::SAVED;
use crate::{
    storage::{
        store::StoreError,
        workspace::{Error, Workspace, Workspaces, cleanup::Fate},
    },
    tenant::TenantId,
};

impl Workspaces {
    /// For an upper that equals its last checkpoint: fails unless the store has all of that
    /// snapshot, and will keep it once the workspace has met its `fate`.
    pub(in crate::storage::workspace) fn check_replaceable(
        &self,
        workspace: &Workspace,
        fate: Fate,
    ) -> Result<(), Error> {
        let Ok(record) = &workspace.record else {
            return Ok(());
        };
        let Some(saved) = workspace.home.checkpoint(SAVED, record)? else {
            return Ok(());
        };
        let (lease, id) = (self.lease(workspace)?, saved.head.snapshot());
        let is_kept = self.briefly(async {
            lease.check_store().await?;
            // Publication shows that the manifest is there, which being the head does not.
            match (lease.store().is_published(id).await?, fate) {
                (false, Fate::Stays) if lease.is_kept(id).await? => {
                    lease.store().has_manifest(id).await
                }
                (is_published, _) => Ok(is_published),
            }
        })?;
        if !is_kept {
            return Err(Error::Unsaved(workspace.name.clone()));
        }
        match self.find_loss(&workspace.tenant, &[&saved.head.manifest])? {
            Some(loss) => Err(Error::CheckpointLost(workspace.name.clone(), loss)),
            None => Ok(()),
        }
    }

    /// Returns what is wrong with the first object of these snapshots that the store has lost.
    pub(in crate::storage::workspace) fn find_loss(
        &self,
        tenant: &TenantId,
        manifests: &[&[u8]],
    ) -> Result<Option<StoreError>, Error> {
        let checked = self
            .repository
            .check_packs(tenant, manifests, &self.pack_index);
        match self.runtime.block_on(checked).map_err(StoreError::try_from) {
            Ok(()) => Ok(None),
            Err(Ok(loss)) if loss.is_data_loss() => Ok(Some(loss)),
            Err(Ok(error)) => Err(awc_snapshot::Error::from(error).into()),
            Err(Err(error)) => Err(error.into()),
        }
    }
}
