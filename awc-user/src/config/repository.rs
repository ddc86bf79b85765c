//! Reads `[cache]`, `[import]`, and the keys of `[quota]` that limit transfers.

use std::{collections::HashMap, path::Path, time::Duration};

use awc_snapshot::{Limit, Limits};

use super::{Invalid, Section, Tenant};
use crate::{
    disks::pressure::Policy,
    storage::{
        cache, fetch,
        repository::{Quotas, Settings, StoreQuota},
    },
};

pub(super) fn read(
    root: &Section<'_>,
    state_dir: &Path,
    policy: &Policy,
    tenants: &[Tenant],
) -> Result<Settings, Invalid> {
    let section = root.section("cache")?;
    let deadlines = Duration::from_millis(100)..=Duration::from_secs(3600);
    let default = cache::Settings::default();
    let cache = cache::Settings {
        max_bytes: section.size_or("max_bytes", 1 << 40)?,
        min_free_inodes: policy.free_inodes.unwrap_or(Policy::DEFAULT_FREE_INODES),
        fetch_deadline: section.within("fetch_deadline", default.fetch_deadline, deadlines)?,
        ..default
    };
    let pressure = root.section("pressure")?;
    let checkpoint_reserve_bytes = pressure.optional_size("checkpoint_reserve_bytes")?;
    let store = super::store::read(&root.section("store")?, state_dir, cache.fetch_deadline)?;
    let fetch = read_fetch(&section)?;
    // Read-ahead is off by default under a rate limit, which would count its bytes twice: once when
    // they are fetched ahead, and again when they are read.
    let read_ahead_bytes = match fetch.max_fetch_bytes_per_second_per_tenant {
        0 => 128 << 20,
        _ => 0,
    };
    Ok(Settings {
        read_ahead_bytes: section.size_or("max_read_ahead_bytes", read_ahead_bytes)?,
        // A store in a local directory is too fast for learned prefetch to help.
        learned_prefetch: section.or("learned_prefetch", store.directory().is_none())?,
        store,
        cache,
        fetch,
        limits: read_limits(&root.section("import")?)?,
        quotas: read_quotas(root, tenants)?,
        checkpoint_reserve_bytes,
    })
}

fn read_fetch(cache: &Section<'_>) -> Result<fetch::Settings, Invalid> {
    let default = fetch::Settings::default();
    Ok(fetch::Settings {
        max_remote_fetches: cache.or("max_remote_fetches", 128)?,
        max_remote_fetches_per_tenant: cache.or("max_remote_fetches_per_tenant", 32)?,
        max_prefetch_fetches: cache.or("max_prefetch_fetches", default.max_prefetch_fetches)?,
        max_bytes_in_flight: cache.size_or("max_bytes_in_flight", default.max_bytes_in_flight)?,
        default_size_reservation: cache
            .size_or("default_size_reservation", default.default_size_reservation)?,
        max_queued_misses: cache.or("max_queued_misses", default.max_queued_misses)?,
        max_fetch_bytes_per_second_per_tenant: cache
            .size_or("max_fetch_bytes_per_second_per_tenant", 0)?,
    })
}

fn read_limits(import: &Section<'_>) -> Result<Limits, Invalid> {
    let mut limits = Limits::default();
    for limit in Limit::ALL {
        let (key, default) = (limit.key().trim_start_matches("import."), limits.get(limit));
        let value = match limit {
            // FUSE passes on names of at most 1,024 bytes.
            Limit::NameBytes => import.within(key, default, 1..=1024)?,
            Limit::Depth | Limit::DirEntries | Limit::Objects => import.or(key, default)?,
            Limit::FileBytes | Limit::SnapshotBytes | Limit::MetadataBytes => {
                import.size_or(key, default)?
            }
        };
        limits = limits.with(limit, value);
    }
    Ok(limits)
}

fn read_quotas(root: &Section<'_>, tenants: &[Tenant]) -> Result<Quotas, Invalid> {
    let mut store_bytes = HashMap::new();
    for (entry, tenant) in root.list("tenants")?.iter().zip(tenants) {
        store_bytes.extend(store_quota(entry)?.map(|quota| (Some(tenant.name.clone()), quota)));
    }
    let quota = root.section("quota")?;
    store_bytes.extend(store_quota(&quota)?.map(|quota| (None, quota)));
    // The range is small because each transfer has a thread.
    let counts = 1..=128;
    Ok(Quotas {
        max_upload_bytes: quota.size_or("max_upload_bytes", 100 << 30)?,
        max_upload_concurrency: quota.within("max_upload_concurrency", 8, counts.clone())?,
        max_export_bytes: quota.size_or("max_export_bytes", 50 << 30)?,
        max_download_concurrency: quota.within("max_download_concurrency", 4, counts)?,
        store_bytes: store_bytes.into(),
    })
}

fn store_quota(section: &Section<'_>) -> Result<Option<StoreQuota>, Invalid> {
    let key = section.key("max_store_bytes");
    let bytes = section.optional_size("max_store_bytes")?;
    Ok(bytes.map(|bytes| StoreQuota { bytes, key }))
}
