//! Taking all of one tenant out of the store and the cache. It only ends and removes: whether data
//! is still needed is for the collector to say.

use std::time::Duration;

use super::{Error, Repository};
use crate::{
    storage::{
        cache::Usage,
        store::{LeaseError, StoreError, Sweep},
    },
    tenant::TenantId,
};

/// An upload on another host may still be running.
const ABANDON_AFTER: Duration = Duration::from_hours(24);

/// What went, or in a dry run would go, and what stays.
#[derive(Debug, Default)]
pub(crate) struct Cleared {
    /// Workspaces that were not on this host.
    pub ended: Vec<String>,
    pub snapshots: usize,
    /// For a dry run, the most that could be freed.
    pub store_bytes: u64,
    pub cached: Usage,
    /// Workspaces whose leases are being renewed.
    pub held: Vec<String>,
    /// Removed snapshots whose data has to stay. A dry run cannot tell.
    pub needed: usize,
    pub unfinished: u64,
    /// Workspaces that have lease records.
    pub chains: usize,
    pub markers: usize,
}

impl Repository {
    /// The workspaces named in `local` are the caller's to remove, beforehand.
    pub(crate) async fn clear(
        &self,
        tenant: &TenantId,
        local: &[String],
        dry_run: bool,
    ) -> Result<Cleared, Error> {
        let (store, mut cleared) = (self.tenant_store(tenant).await?, Cleared::default());
        for name in store.workspaces().await? {
            cleared.chains += 1;
            let (chain, is_local) = (store.chain(&name), local.contains(&name.to_string()));
            let outcome = match dry_run {
                true if is_local => continue,
                true => async { chain.check_free(chain.live().await?).await }.await,
                false => chain.remove().await,
            };
            match outcome {
                Ok(()) if is_local => {}
                Ok(()) => cleared.ended.push(name.to_string()),
                Err(StoreError::Lease(LeaseError::Unknown(_))) => {}
                Err(StoreError::Lease(LeaseError::Held { .. })) => {
                    cleared.held.push(name.to_string())
                }
                Err(error) => return Err(error.into()),
            }
        }
        cleared.snapshots = store.snapshots().await?.len();
        if dry_run {
            cleared.store_bytes = store.stored_bytes().await?;
            cleared.markers = cleared.snapshots;
        } else {
            store.remove_all().await?;
            let sweep = Sweep {
                dry_run,
                abandon_after: ABANDON_AFTER,
            };
            let collected = self.collect(tenant, sweep).await?;
            (cleared.store_bytes, cleared.unfinished) = (collected.bytes, collected.unfinished);
            cleared.needed = collected.kept.len();
        }
        cleared.markers += store.removed().await?.len();
        cleared.cached = self.cache().await?.tenant(tenant).purge(dry_run).await?;
        Ok(cleared)
    }
}
