//! Each tenant's bytes in the store, against `max_store_bytes`.
//!
//! The store is listed when a tenant's upload starts with no other running. Uploads that overlap
//! share that figure and claim from it atomically, so they cannot pass the limit together.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::OnceCell;

use super::{Error, StoreQuota, remote::Remote};
use crate::{
    storage::fetch::{Limit, lock},
    tenant::TenantId,
};

type Stored = OnceCell<AtomicU64>;

#[derive(Default)]
pub(super) struct Usage(Mutex<BTreeMap<TenantId, Account>>);

#[derive(Default)]
struct Account {
    stored: Weak<Stored>,
    written: Arc<AtomicU64>,
}

/// One upload's part. Dropped without [`Claim::keep`], it is given back.
pub(super) struct Claim {
    quota: Option<StoreQuota>,
    stored: Arc<Stored>,
    written: Arc<AtomicU64>,
    bytes: u64,
}

impl Usage {
    pub(super) async fn claim(
        &self,
        remote: &Remote,
        quota: Option<StoreQuota>,
    ) -> Result<Claim, Error> {
        let claim = {
            let mut accounts = lock(&self.0);
            let account = accounts.entry(remote.tenant.clone()).or_default();
            let stored = account.stored.upgrade().unwrap_or_default();
            account.stored = Arc::downgrade(&stored);
            Claim {
                quota,
                stored,
                written: account.written.clone(),
                bytes: 0,
            }
        };
        if claim.quota.is_some() {
            let list = || async {
                remote
                    .read(None, || remote.store.stored_bytes())
                    .await
                    .map(AtomicU64::new)
            };
            claim.stored.get_or_try_init(list).await?;
        }
        Ok(claim)
    }

    /// What has been written for each tenant since the start, failed uploads included.
    pub(super) fn written(&self) -> BTreeMap<TenantId, u64> {
        let accounts = lock(&self.0);
        (accounts.iter())
            .map(|(tenant, account)| (tenant.clone(), account.written.load(Relaxed)))
            .collect()
    }
}

impl Claim {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        if let Some((quota, stored)) = self.quota.as_ref().zip(self.stored.get()) {
            let value = quota.bytes;
            let within = |now: u64| now.checked_add(bytes).filter(|&sum| sum <= value);
            stored
                .fetch_update(Relaxed, Relaxed, within)
                .map_err(|now| Error::StoreFull {
                    limit: Limit {
                        key: "quota.max_store_bytes",
                        value,
                        observed: now.saturating_add(bytes),
                    },
                    key: quota.key.clone(),
                })?;
        }
        self.bytes += bytes;
        self.written.fetch_add(bytes, Relaxed);
        Ok(())
    }

    pub(super) fn keep(mut self) {
        self.bytes = 0;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(stored) = self.stored.get() {
            stored.fetch_sub(self.bytes, Relaxed);
        }
    }
}
