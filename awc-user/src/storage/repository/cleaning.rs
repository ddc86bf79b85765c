//! Removing snapshots and collecting what they leave. Neither is held to the reserve, since they
//! are how a local store gives space back.

use super::{Error, Repository};
use crate::{
    storage::store::{Collected, Sweep},
    tenant::TenantId,
};
use awc_snapshot::SnapshotId;

impl Repository {
    pub(crate) async fn remove(
        &self,
        tenant: &TenantId,
        name_or_id: &str,
    ) -> Result<SnapshotId, Error> {
        Ok(self.tenant_store(tenant).await?.remove(name_or_id).await?)
    }

    /// It reads all of the tenant's metadata, so it counts as a download.
    pub(crate) async fn collect(
        &self,
        tenant: &TenantId,
        sweep: Sweep,
    ) -> Result<Collected, Error> {
        let slot = self.downloads.take(tenant).await?;
        let (store, remote) = (self.tenant_store(tenant).await?, self.remote(tenant).await?);
        slot.run(move |halt| Ok(halt.wait(store.collect(&remote, sweep))??))
            .await
    }
}
