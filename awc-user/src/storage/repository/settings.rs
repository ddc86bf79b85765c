//! The settings of the store, the cache and transfers.

use std::collections::HashMap;

use awc_snapshot::Limits;

use crate::{
    live::Live,
    storage::{cache, fetch, store::StoreConfig},
    tenant::TenantId,
};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub store: StoreConfig,
    pub cache: cache::Settings,
    pub fetch: fetch::Settings,
    pub read_ahead_bytes: u64,
    pub learned_prefetch: bool,
    pub limits: Limits,
    pub quotas: Quotas,
    /// If this is unset, the reserve of the volume that is written to applies.
    pub checkpoint_reserve_bytes: Option<u64>,
}

/// Each field is the config key of the same name under `[quota]`.
#[derive(Clone, Debug)]
pub(crate) struct Quotas {
    pub max_upload_bytes: u64,
    pub max_upload_concurrency: u32,
    pub max_export_bytes: u64,
    pub max_download_concurrency: u32,
    /// Each tenant's `max_store_bytes`. The default from `[quota]` has the key `None`.
    pub store_bytes: Live<HashMap<Option<TenantId>, StoreQuota>>,
}

#[derive(Clone, Debug)]
pub(crate) struct StoreQuota {
    pub bytes: u64,
    /// The config key that set this quota.
    pub key: String,
}

impl Quotas {
    pub(super) fn max_store_bytes(&self, tenant: &TenantId) -> Option<StoreQuota> {
        let quotas = self.store_bytes.get();
        (quotas.get(&Some(tenant.clone())).or(quotas.get(&None))).cloned()
    }
}
