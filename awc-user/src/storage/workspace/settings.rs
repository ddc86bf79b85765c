//! What the config says about workspaces.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use crate::{live::Live, quota::Rate, tenant::TenantId};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub cgroup_parent: PathBuf,
    pub host_mounts: Count,
    /// For a tenant without an entry.
    pub allowance: Live<Allowance>,
    pub tenants: Live<HashMap<TenantId, Entry>>,
    pub leasing: Leasing,
    pub checkpointing: super::Checkpointing,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Leasing {
    pub renew_interval: Duration,
    pub expiry: Duration,
    pub disconnected_grace: Duration,
    /// How long an upper that is all in the store stays after an unmount.
    pub local_grace: Duration,
    pub key_retention: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub uids: Vec<u32>,
    pub cgroups: Vec<PathBuf>,
    /// Whether the daemon may freeze what is in them.
    pub freeze: bool,
    pub allowance: Allowance,
}

#[derive(Clone, Debug)]
pub(crate) struct Allowance {
    pub mounts: Count,
    pub workspaces: Count,
    pub rate: Rate,
}

#[derive(Clone, Debug)]
pub(crate) struct Count {
    /// `u64::MAX` if unlimited.
    pub most: u64,
    /// The key that set it.
    pub key: String,
}

impl Settings {
    pub(super) fn entry(&self, tenant: &TenantId) -> Option<Entry> {
        self.tenants.get().get(tenant).cloned()
    }

    pub(super) fn allowance(&self, tenant: &TenantId) -> Allowance {
        let usual = || Allowance::clone(&self.allowance.get());
        self.entry(tenant)
            .map_or_else(usual, |entry| entry.allowance)
    }
}
