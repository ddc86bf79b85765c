//! What the config says about containment.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use super::Both;
use crate::{disks::observe::Subtrees, tenant::TenantId};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub dry_run: bool,
    pub scan_interval: Duration,
    /// For a tenant without an entry.
    pub limits: Limits,
    pub tenants: BTreeMap<TenantId, Entry>,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub cgroups: Vec<PathBuf>,
    /// Whether the daemon may freeze what is in them.
    pub freeze: bool,
    pub limits: Limits,
}

/// On all of one tenant's uppers together.
pub(crate) type Limits = Both<Option<Bound>>;

#[derive(Clone, Debug)]
pub(crate) struct Bound {
    pub most: u64,
    /// The key that set it.
    pub key: String,
}

impl Settings {
    pub(crate) fn limits(&self, tenant: &TenantId) -> &Limits {
        (self.tenants.get(tenant)).map_or(&self.limits, |entry| &entry.limits)
    }

    pub(super) fn may_freeze(&self, tenant: &TenantId) -> bool {
        (self.tenants.get(tenant)).is_some_and(|entry| entry.freeze && !entry.cgroups.is_empty())
    }

    pub(super) fn subtrees(&self) -> Vec<Subtrees> {
        let subtrees = self.tenants.iter().map(|(tenant, entry)| Subtrees {
            tenant: tenant.clone(),
            cgroups: entry.cgroups.clone(),
        });
        subtrees.collect()
    }
}
