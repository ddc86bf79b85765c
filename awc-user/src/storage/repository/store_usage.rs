//! Counts each tenant's bytes in the store against `max_store_bytes`.
//!
//! The store is listed when a tenant starts an upload and has no other running. Concurrent uploads
//! share that total and add to it atomically, so together they cannot exceed the quota.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{Error, StoreQuota, error::Result, remote::Remote};
use crate::{storage::fetch::Limit, tenant::TenantId};

type Stored = OnceCell<AtomicU64>;

#[derive(Default)]
pub(super) struct StoreUsage(Mutex<BTreeMap<TenantId, Account>>);

#[derive(Default)]
struct Account {
    stored: Weak<Stored>,
    written: Arc<AtomicU64>,
}

/// One upload's share of the quota. It is given back on drop, unless [`Self::keep`] was called.
pub(super) struct QuotaClaim {
    quota: Option<StoreQuota>,
    stored: Arc<Stored>,
    written: Arc<AtomicU64>,
    pub bytes: u64,
}

impl StoreUsage {
    pub(super) async fn claim(
        &self,
        remote: &Remote,
        quota: Option<StoreQuota>,
    ) -> Result<QuotaClaim> {
        let claim = {
            let mut accounts = self.0.lock();
            let account = accounts.entry(remote.tenant.clone()).or_default();
            let stored = account.stored.upgrade().unwrap_or_default();
            account.stored = Arc::downgrade(&stored);
            QuotaClaim {
                quota,
                stored,
                written: account.written.clone(),
                bytes: 0,
            }
        };
        if claim.quota.is_some() {
            let list = || remote.read(None, || remote.store.stored_bytes());
            let list = || list().map_ok(AtomicU64::new);
            claim.stored.get_or_try_init(list).await?;
        }
        Ok(claim)
    }

    /// The bytes written for each tenant since the daemon started, including failed uploads.
    pub(super) fn written(&self) -> BTreeMap<TenantId, u64> {
        let accounts = self.0.lock();
        (accounts.iter())
            .map(|(tenant, account)| (tenant.clone(), account.written.load(Relaxed)))
            .collect()
    }
}

impl QuotaClaim {
    pub(super) fn grow(&mut self, bytes: u64) -> Result<()> {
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

impl Drop for QuotaClaim {
    fn drop(&mut self) {
        if let Some(stored) = self.stored.get() {
            stored.fetch_sub(self.bytes, Relaxed);
        }
    }
}
