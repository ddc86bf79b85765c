//! A tenant's snapshots. One that cannot be read is listed with the reason, and hides no other.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Error, Repository, remote::Remote};
use crate::{
    storage::store::{Name, StoreError},
    tenant::TenantId,
};
use awc_snapshot::{Limit, Limits, Manifest, Snapshot, SnapshotId};

const READS_AT_ONCE: usize = 8;

pub(crate) struct Listed {
    /// `None` for a name whose own record is damaged.
    pub id: Option<SnapshotId>,
    pub name: Option<Name>,
    pub manifest: Result<Manifest, awc_snapshot::Error>,
}

impl Repository {
    /// The named ones by name, and then the others. Each read has `patience` at most.
    pub(crate) async fn list(
        &self,
        tenant: &TenantId,
        patience: Duration,
    ) -> Result<Vec<Listed>, Error> {
        let mut remote = self.remote(tenant).await?;
        remote.deadline = remote.deadline.min(patience);
        let remote = &remote;
        let ids = remote.read(None, || remote.store.snapshots()).await?;
        let mut unnamed: BTreeMap<_, _> = ids.into_iter().map(|id| (id, None)).collect();
        let names = remote.read(None, || remote.store.names()).await?;
        let named: Vec<_> = stream::iter(names)
            .map(|name| async move {
                let id = remote.read(None, || remote.store.named(&name)).await;
                describe(remote, Some(name), id).await
            })
            .buffered(READS_AT_ONCE)
            .try_collect()
            .await?;
        for id in named.iter().flatten().filter_map(|listed| listed.id) {
            unnamed.remove(&id);
        }
        let others: Vec<_> = stream::iter(unnamed)
            .map(|(id, name)| describe(remote, name, Ok(Some(id))))
            .buffered(READS_AT_ONCE)
            .try_collect()
            .await?;
        Ok(named.into_iter().chain(others).flatten().collect())
    }
}

/// `None` if it has gone since it was listed.
async fn describe(
    remote: &Remote,
    name: Option<Name>,
    found: Result<Option<SnapshotId>, StoreError>,
) -> Result<Option<Listed>, Error> {
    let (id, bytes) = match found {
        Ok(None) => return Ok(None),
        Ok(Some(id)) => (
            Some(id),
            remote.read(None, || remote.store.manifest(id)).await,
        ),
        Err(error) => (None, Err(error)),
    };
    let unlimited = Limit::ALL
        .into_iter()
        .fold(Limits::default(), |limits, limit| {
            limits.with(limit, u64::MAX)
        });
    let manifest = match bytes {
        Err(error @ StoreError::Late { .. }) => return Err(error.into()),
        Err(StoreError::NoSuchSnapshot(_)) if name.is_none() => return Ok(None),
        Err(error) => Err(error.into()),
        Ok(bytes) => {
            Snapshot::open(&bytes, remote.clone(), unlimited).map(|opened| *opened.manifest())
        }
    };
    Ok(Some(Listed { id, name, manifest }))
}
