//! What SIGHUP can change in a running daemon: who the tenants are, and what each may have.

use super::{Config, Setting};

/// By their last names, in `[quota]` or in a `[[tenants]]` entry.
const PER_TENANT: [&str; 13] = [
    "name",
    "cgroups",
    "uids",
    "freeze",
    "api_rate_per_second",
    "api_burst",
    "max_mounts_per_tenant",
    "max_workspaces_per_tenant",
    "max_mount_rate_per_second",
    "max_mount_burst",
    "max_store_bytes",
    "max_upper_bytes",
    "max_upper_inodes",
];
const OTHERS: [&str; 2] = ["pressure.dry_run", "pressure.scan_interval"];

fn is_live(Setting { key, .. }: &Setting) -> bool {
    let (section, name) = key.split_once('.').unwrap_or_default();
    let is_for_tenants = section == "quota" || section.starts_with("tenants[");
    (is_for_tenants && PER_TENANT.contains(&name)) || OTHERS.contains(&key.as_str())
}

impl Config {
    /// Returns the keys that have changed too, and keep their old values until a restart.
    pub(crate) fn take_from(&self, newer: &Self) -> Vec<String> {
        self.containment.take_from(&newer.containment);
        (self.workspaces.tenants).take_from(&newer.workspaces.tenants);
        (self.workspaces.allowance).take_from(&newer.workspaces.allowance);
        (self.repository.quotas.store_bytes).take_from(&newer.repository.quotas.store_bytes);
        // Last, so that a new tenant finds its limits in place.
        self.tenants.take_from(&newer.tenants);

        let (old, new) = (self.settings.get(), newer.settings.get());
        let kept = || old.iter().filter(|setting| !is_live(setting));
        let differs = |setting: &&Setting| match kept().find(|kept| kept.key == setting.key) {
            Some(kept) => kept.value != setting.value,
            None => setting.line.is_some(),
        };
        let waiting = new
            .iter()
            .filter(|setting| !is_live(setting))
            .filter(differs);
        let removed = kept().filter(|kept| {
            kept.line.is_some() && !new.iter().any(|setting| setting.key == kept.key)
        });
        let in_force = kept().chain(new.iter().filter(|setting| is_live(setting)));
        self.settings
            .take_from(&Vec::from_iter(in_force.cloned()).into());
        waiting
            .chain(removed)
            .map(|setting| setting.key.clone())
            .collect()
    }
}
