//! The store, the cache and the fetch limiter as one service. Every call is for one tenant, and
//! reaches only that tenant's keys and objects.

mod ahead;
mod blocks;
mod cleaning;
mod clearing;
mod error;
mod learning;
mod listing;
mod live;
mod passes;
mod pressure;
mod remote;
mod reserve;
mod settings;
mod slots;
mod uploads;
mod usage;
mod warming;

use std::{
    collections::BTreeMap,
    mem,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::{SetOnce, watch},
    time::{sleep, timeout},
};

use self::{ahead::Ahead, remote::Remote, usage::Usage};
pub(crate) use self::{
    blocks::Blocks,
    error::Error,
    listing::Listed,
    live::{DiffFormat, Live, Tree},
    reserve::{Reserve, Shortage},
    settings::{Quotas, Settings, StoreQuota},
    slots::{Slot, Slots},
    uploads::Target,
    warming::Part,
};
use crate::{
    disks::pressure::Report,
    quota::limits,
    state::State,
    storage::{
        cache::{self, Cache},
        fetch::{self, Limiter},
        store::{Store, StoreError},
    },
    tenant::TenantId,
};
use awc_snapshot::Snapshot;

/// How long a request waits for the state directory, just after the start or on a hung disk.
const OPENING_WAIT: Duration = Duration::from_secs(5);
const OPENING_RETRY: Duration = Duration::from_secs(1);
/// In the state directory.
const CACHE_DIR: &str = "cache";

pub(crate) struct Repository {
    settings: Settings,
    report: watch::Receiver<Arc<Report>>,
    /// A local one is empty until its directory has been made, which a full volume can put off.
    store: OnceLock<Store>,
    /// Empty until the daemon holds the state directory.
    cache: Arc<SetOnce<Cache>>,
    limiter: Arc<Limiter>,
    ahead: Arc<Ahead>,
    state_reserve: Reserve,
    /// `None` for S3.
    store_reserve: Option<Reserve>,
    uploads: Slots,
    /// Exports, verifies, prefetches and pins.
    downloads: Slots,
    usage: Usage,
}

/// Taking it does no I/O.
pub(crate) struct Status {
    pub cache: cache::Status,
    pub fetch: fetch::Counters,
    pub read_ahead_bytes: u64,
    pub store_written_bytes: BTreeMap<TenantId, u64>,
    pub uploads: u64,
    pub downloads: u64,
}

impl Repository {
    /// Waits for no disk and sends no request. It fails only for want of S3 credentials.
    pub(crate) fn start(
        settings: Settings,
        state_dir: &Path,
        report: watch::Receiver<Arc<Report>>,
        state: State,
        held: watch::Receiver<bool>,
    ) -> Result<Arc<Self>, StoreError> {
        let (cache, cache_dir) = (Arc::new(SetOnce::new()), state_dir.join(CACHE_DIR));
        let reserve = |dir| {
            let bytes = settings.checkpoint_reserve_bytes;
            Reserve::new(dir, bytes, report.clone(), cache.clone(), &cache_dir)
        };
        let quotas = &settings.quotas;
        let repository = Arc::new(Self {
            store: match settings.store.directory() {
                Some(_) => OnceLock::new(),
                None => Store::open(&settings.store)?.into(),
            },
            cache: cache.clone(),
            limiter: Arc::new(Limiter::new(settings.fetch)),
            ahead: Arc::new(Ahead::new(
                settings.read_ahead_bytes,
                settings.cache.fetch_deadline,
            )),
            state_reserve: reserve(state_dir),
            store_reserve: settings.store.directory().map(reserve),
            uploads: Slots::new(limits::UPLOADS.key, quotas.max_upload_concurrency),
            downloads: Slots::new(limits::DOWNLOADS.key, quotas.max_download_concurrency),
            usage: Usage::default(),
            settings,
            report,
        });
        tokio::spawn(
            repository
                .clone()
                .open_directories(state_dir.into(), state, held),
        );
        Ok(repository)
    }

    async fn open_directories(
        self: Arc<Self>,
        state_dir: PathBuf,
        state: State,
        mut held: watch::Receiver<bool>,
    ) {
        if held.wait_for(|&held| held).await.is_err() {
            return;
        }
        // It is known only once the ladder has its first reading, which readers must not wait for.
        let runtime = Handle::current();
        let policy = move || runtime.block_on(state.policy());
        let mut is_logged = false;
        let cache = loop {
            let (state_dir, policy, this) = (state_dir.clone(), policy.clone(), self.clone());
            let opened = cache::unblock(move || {
                // Made from here, it would get the cache's mode.
                state_dir.metadata()?;
                Cache::open(
                    &state_dir.join(CACHE_DIR),
                    this.settings.cache,
                    policy,
                    this.limiter.clone(),
                )
            });
            match opened.await {
                Ok(cache) => break cache,
                Err(_) if mem::replace(&mut is_logged, true) => {}
                Err(error) => tracing::warn!("cannot open the cache yet: {error}"),
            }
            sleep(OPENING_RETRY).await;
        };
        pressure::follow(cache.clone(), self.report.clone());
        // Nothing else sets it.
        let _ = self.cache.set(cache);
        if let Err(error) = self.store().await {
            tracing::warn!("cannot open the store yet: {error}");
        }
    }

    /// A snapshot by name or id, read through the cache. It asks the store for the manifest.
    pub(crate) async fn open(
        &self,
        tenant: &TenantId,
        name_or_id: &str,
    ) -> Result<Snapshot<Blocks>, awc_snapshot::Error> {
        let manifest = self.remote(tenant).await?.manifest(name_or_id).await?;
        self.reopen(tenant, &manifest).await
    }

    /// The same from a manifest that was kept, so it works while the store is down.
    pub(crate) async fn reopen(
        &self,
        tenant: &TenantId,
        manifest: &[u8],
    ) -> Result<Snapshot<Blocks>, awc_snapshot::Error> {
        let blocks = Blocks {
            store: self.store().await?.tenant(tenant),
            cache: self.cache().await?.tenant(tenant),
            ahead: self.ahead.clone(),
            trail: Arc::default(),
        };
        Snapshot::open(manifest, blocks, self.settings.limits)
    }

    /// Waits a while until [`Self::reopen`] can work, and says whether it can.
    pub(crate) async fn is_open(&self) -> bool {
        self.cache().await.is_ok() && self.store().await.is_ok()
    }

    pub(crate) fn limits(&self) -> awc_snapshot::Limits {
        self.settings.limits
    }

    /// The check that a new writable mount must pass.
    pub(crate) fn state_reserve(&self) -> &Reserve {
        &self.state_reserve
    }

    pub(crate) fn status(&self) -> Status {
        let store_written_bytes = self.usage.written();
        let cache = self.cache.get().map(|cache| {
            // So that a tenant which has only imported is listed too.
            store_written_bytes
                .keys()
                .for_each(|id| drop(cache.tenant(id)));
            cache.status()
        });
        Status {
            cache: cache.unwrap_or_default(),
            fetch: self.limiter.counters(),
            read_ahead_bytes: self.ahead.bytes(),
            store_written_bytes,
            uploads: self.uploads.in_use(),
            downloads: self.downloads.in_use(),
        }
    }

    /// Finishes the cache's installs and saves its index, for a clean stop.
    pub(crate) async fn flush(&self) {
        if let Some(cache) = self.cache.get() {
            cache.flush().await;
        }
    }

    /// For writes, and for the small reads that go with them.
    pub(crate) async fn tenant_store(
        &self,
        tenant: &TenantId,
    ) -> Result<crate::storage::store::TenantStore, StoreError> {
        Ok(self.store().await?.tenant(tenant))
    }

    async fn remote(&self, tenant: &TenantId) -> Result<Remote, StoreError> {
        Ok(Remote {
            store: self.store().await?.tenant(tenant).without_retries(),
            tenant: tenant.clone(),
            limiter: self.limiter.clone(),
            deadline: self.settings.cache.fetch_deadline,
        })
    }

    async fn cache(&self) -> Result<&Cache, StoreError> {
        timeout(OPENING_WAIT, self.cache.wait())
            .await
            .map_err(|_| StoreError::Late {
                deadline: OPENING_WAIT,
                last: "the state directory cannot be used; `awc status` and the log say why".into(),
            })
    }

    async fn store(&self) -> Result<&Store, StoreError> {
        if let Some(store) = self.store.get() {
            return Ok(store);
        }
        // By default it lies in the state directory too.
        self.cache().await?;
        let config = self.settings.store.clone();
        let store = cache::unblock(move || Store::open(&config)).await?;
        Ok(self.store.get_or_init(|| store))
    }
}
