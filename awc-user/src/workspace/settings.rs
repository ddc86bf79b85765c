//! What the config says about workspaces.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use crate::{quota::Rate, tenant::TenantId};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub cgroup_parent: PathBuf,
    pub host_mounts: Count,
    /// For a tenant without an entry.
    pub allowance: Allowance,
    pub tenants: HashMap<TenantId, Entry>,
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
    pub(super) fn allowance(&self, tenant: &TenantId) -> &Allowance {
        (self.tenants.get(tenant)).map_or(&self.allowance, |entry| &entry.allowance)
    }
}
