//! The tenants' counters, in the form that the usage roll-ups store.

use std::{collections::BTreeMap, sync::Arc};

use awc_protocol::usage::OnBehalf;

use super::host::Host;
use crate::{
    disks::observe::TenantUsage,
    history::{ByTenant, Totals},
};

/// Samples the probes, so it can block briefly.
pub(crate) fn tenants(host: &Host) -> Vec<TenantUsage> {
    (host.observer.as_ref()).map_or_else(Vec::new, |observer| observer.tenants_in_this_run())
}

/// The paths of the volumes on which net growth is measured.
pub(crate) fn volumes_with_growth(host: &Host) -> Vec<Arc<str>> {
    (host.observer.as_ref()).map_or_else(Vec::new, |observer| observer.volumes_with_growth())
}

/// The bytes that the daemon has written to the cache and the store for each tenant.
pub(super) fn on_behalf(host: &Host) -> BTreeMap<String, OnBehalf> {
    let (status, mut all) = (host.repository.status(), BTreeMap::<_, OnBehalf>::new());
    for own in status.cache.tenants {
        let written = all.entry(own.tenant.to_string()).or_default();
        written.cache_written_bytes = own.counters.written_bytes;
    }
    for (tenant, bytes) in status.store_written_bytes {
        let written = all.entry(tenant.to_string()).or_default();
        written.store_written_bytes = bytes;
    }
    all.retain(|_, written| *written != OnBehalf::default());
    all
}

pub(crate) fn totals(host: &Host, tenants: &[TenantUsage]) -> ByTenant {
    let measured = |TenantUsage { name, total, .. }: &TenantUsage| {
        let (dirtied, written, stalled_ms) =
            (total.dirtied, total.written, total.wait_ns / 1_000_000);
        let totals = [
            dirtied,
            written,
            total.allocated,
            total.read,
            stalled_ms,
            0,
            0,
        ];
        (name.to_string(), Totals(totals))
    };
    let mut all: ByTenant = tenants.iter().map(measured).collect();
    for (name, written) in on_behalf(host) {
        let Totals([.., cached, stored]) = all.entry(name).or_default();
        (*cached, *stored) = (written.cache_written_bytes, written.store_written_bytes);
    }
    all
}

pub(super) fn now(host: &Host) -> ByTenant {
    totals(host, &tenants(host))
}
