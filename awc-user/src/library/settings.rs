//! What the config says about the store, the cache and transfers.

use crate::{cache, fetch, snapshot::Limits, store::StoreConfig};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub store: StoreConfig,
    pub cache: cache::Settings,
    pub fetch: fetch::Settings,
    pub limits: Limits,
    /// Unset, it is the reserve of the volume that is written to.
    pub checkpoint_reserve_bytes: Option<u64>,
}
