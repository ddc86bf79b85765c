//! `[cache]`, `[import]`, and the quotas on transfers.

use std::{collections::HashMap, path::Path, time::Duration};

use super::{
    Tenant,
    section::{Invalid, Section},
    values::Size,
};
use crate::{
    disks::pressure::Policy,
    storage::{
        cache, fetch,
        repository::{Quotas, Settings, StoreQuota},
    },
};
use awc_snapshot::{Limit, Limits};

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
        max_bytes: size(&section, "max_bytes", 1 << 40)?,
        min_free_inodes: policy.free_inodes.unwrap_or(Policy::DEFAULT_FREE_INODES),
        fetch_deadline: section.within("fetch_deadline", default.fetch_deadline, deadlines)?,
        ..default
    };
    let reserve = root
        .section("pressure")?
        .optional("checkpoint_reserve_bytes")?;
    let store = super::store::read(&root.section("store")?, state_dir, cache.fetch_deadline)?;
    let fetch = read_fetch(&section)?;
    // A rate counts a segment as it is fetched, and its blocks again as they are read.
    let read_ahead_bytes = match fetch.max_fetch_bytes_per_second_per_tenant {
        0 => 128 << 20,
        _ => 0,
    };
    Ok(Settings {
        read_ahead_bytes: size(&section, "max_read_ahead_bytes", read_ahead_bytes)?,
        // A directory answers too fast for a profile to gain anything.
        learned_prefetch: section.or("learned_prefetch", store.directory().is_none())?,
        store,
        cache,
        fetch,
        limits: read_limits(&root.section("import")?)?,
        quotas: read_quotas(root, tenants)?,
        checkpoint_reserve_bytes: reserve.map(|Size(bytes)| bytes),
    })
}

fn size(section: &Section<'_>, key: &str, default: u64) -> Result<u64, Invalid> {
    section.or(key, Size(default)).map(|Size(bytes)| bytes)
}

fn read_fetch(cache: &Section<'_>) -> Result<fetch::Settings, Invalid> {
    let default = fetch::Settings::default();
    Ok(fetch::Settings {
        max_remote_fetches: cache.or("max_remote_fetches", 128)?,
        max_remote_fetches_per_tenant: cache.or("max_remote_fetches_per_tenant", 32)?,
        max_prefetch_fetches: cache.or("max_prefetch_fetches", default.max_prefetch_fetches)?,
        max_bytes_in_flight: size(cache, "max_bytes_in_flight", default.max_bytes_in_flight)?,
        default_size_reservation: size(
            cache,
            "default_size_reservation",
            default.default_size_reservation,
        )?,
        max_queued_misses: cache.or("max_queued_misses", default.max_queued_misses)?,
        max_fetch_bytes_per_second_per_tenant: size(
            cache,
            "max_fetch_bytes_per_second_per_tenant",
            0,
        )?,
    })
}

fn read_limits(import: &Section<'_>) -> Result<Limits, Invalid> {
    Limit::ALL
        .into_iter()
        .try_fold(Limits::default(), |limits, limit| {
            let (key, default) = (limit.key().trim_start_matches("import."), limits.get(limit));
            let value = match limit {
                // The most that FUSE passes on.
                Limit::NameBytes => import.within(key, default, 1..=1024)?,
                Limit::Depth | Limit::DirEntries | Limit::Objects => import.or(key, default)?,
                Limit::FileBytes | Limit::SnapshotBytes | Limit::MetadataBytes => {
                    size(import, key, default)?
                }
            };
            Ok(limits.with(limit, value))
        })
}

fn read_quotas(root: &Section<'_>, tenants: &[Tenant]) -> Result<Quotas, Invalid> {
    let mut store_bytes = HashMap::new();
    for (entry, tenant) in root.list("tenants")?.iter().zip(tenants) {
        store_bytes.extend(store_quota(entry)?.map(|quota| (Some(tenant.name.clone()), quota)));
    }
    let quota = root.section("quota")?;
    store_bytes.extend(store_quota(&quota)?.map(|quota| (None, quota)));
    // Each transfer has a thread.
    let counts = 1..=128;
    Ok(Quotas {
        max_upload_bytes: size(&quota, "max_upload_bytes", 100 << 30)?,
        max_upload_concurrency: quota.within("max_upload_concurrency", 8, counts.clone())?,
        max_export_bytes: size(&quota, "max_export_bytes", 50 << 30)?,
        max_download_concurrency: quota.within("max_download_concurrency", 4, counts)?,
        store_bytes: store_bytes.into(),
    })
}

fn store_quota(section: &Section<'_>) -> Result<Option<StoreQuota>, Invalid> {
    let key = section.key("max_store_bytes");
    let bytes = section.optional("max_store_bytes")?;
    Ok(bytes.map(|Size(bytes)| StoreQuota { bytes, key }))
}
