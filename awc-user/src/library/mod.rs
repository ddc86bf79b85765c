//! The store, the cache and the fetch limiter as one service. Every call is for one tenant, and
//! reaches only that tenant's keys and objects.

mod blocks;
mod pressure;
mod remote;
mod reserve;
mod settings;

use std::{
    io,
    path::Path,
    sync::{Arc, OnceLock},
};

use awc_sqlite_guard::Policy;
use tokio::sync::watch;

use self::remote::Remote;
pub(crate) use self::{
    blocks::Blocks,
    reserve::{Reserve, Shortage},
    settings::Settings,
};
use crate::{
    cache::Cache,
    fetch::Limiter,
    pressure::Report,
    snapshot::{Error, Snapshot},
    store::{Store, StoreError},
    sys::mounts::MountTable,
    tenant::TenantId,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot open the cache: {0}")]
    Cache(#[from] io::Error),
}

pub(crate) struct Library {
    settings: Settings,
    /// Empty for as long as a local store's directory cannot be made, as on a full volume.
    store: OnceLock<Store>,
    cache: Cache,
    limiter: Arc<Limiter>,
    state_reserve: Reserve,
    /// `None` for S3.
    store_reserve: Option<Reserve>,
}

impl Library {
    /// Sends no request. `policy` guards the cache's index.
    pub(crate) fn start(
        settings: Settings,
        state_dir: &Path,
        mounts: &MountTable,
        report: watch::Receiver<Arc<Report>>,
        policy: Policy,
    ) -> Result<Arc<Self>, StartError> {
        let store = match Store::open(&settings.store) {
            Ok(store) => OnceLock::from(store),
            Err(StoreError::Full { .. }) => OnceLock::new(),
            Err(error) => return Err(error.into()),
        };
        let reserve = |dir: &Path| {
            Reserve::new(
                dir,
                mounts,
                settings.checkpoint_reserve_bytes,
                report.clone(),
            )
        };
        let limiter = Arc::new(Limiter::new(settings.fetch));
        let cache_dir = state_dir.join("cache");
        let cache = Cache::open(&cache_dir, settings.cache, policy, limiter.clone())?;
        let library = Self {
            state_reserve: reserve(state_dir),
            store_reserve: settings.store.directory().map(reserve),
            settings,
            store,
            cache,
            limiter,
        };
        pressure::follow(library.cache.clone(), report);
        Ok(Arc::new(library))
    }

    /// A snapshot by name or id, read through the cache. It asks the store for the manifest.
    pub(crate) async fn open(
        &self,
        tenant: &TenantId,
        name_or_id: &str,
    ) -> Result<Snapshot<Blocks>, Error> {
        let manifest = self.remote(tenant).await?.manifest(name_or_id).await?;
        self.reopen(tenant, &manifest).await
    }

    /// The same from a manifest that was kept, so it works while the store is down.
    pub(crate) async fn reopen(
        &self,
        tenant: &TenantId,
        manifest: &[u8],
    ) -> Result<Snapshot<Blocks>, Error> {
        let blocks = Blocks {
            store: self.store().await?.tenant(tenant),
            cache: self.cache.tenant(tenant),
        };
        Snapshot::open(manifest, blocks, self.settings.limits)
    }

    /// The check that a new writable mount must pass.
    pub(crate) fn state_reserve(&self) -> &Reserve {
        &self.state_reserve
    }

    /// Finishes the cache's installs and saves its index, for a clean stop.
    pub(crate) async fn flush(&self) {
        self.cache.flush().await;
    }

    async fn remote(&self, tenant: &TenantId) -> Result<Remote, StoreError> {
        Ok(Remote {
            store: self.store().await?.tenant(tenant).without_retries(),
            tenant: tenant.clone(),
            limiter: self.limiter.clone(),
            deadline: self.settings.cache.fetch_deadline,
        })
    }

    async fn store(&self) -> Result<&Store, StoreError> {
        if let Some(store) = self.store.get() {
            return Ok(store);
        }
        let config = self.settings.store.clone();
        let store = crate::cache::unblock(move || Store::open(&config)).await?;
        Ok(self.store.get_or_init(|| store))
    }
}
