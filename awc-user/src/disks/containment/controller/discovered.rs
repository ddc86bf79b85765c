//! Discovered tenants, such as containers, that a `[[policies]]` entry lets the controller freeze.
//! Such a tenant gets a state when it first writes, and loses the state once its cgroup is gone.

use std::{path::Path, sync::Arc, time::Duration};

use awc_sys::process::monotonic;

use super::Controller;
use crate::disks::containment::Reason;

/// A tenant's growth is remembered for this long after its cgroup has gone, so that a container
/// cannot go on filling a volume by being restarted.
const REMEMBERED_FOR: Duration = Duration::from_mins(1);

impl Controller {
    /// Returns whether the tenant that is named after `cgroup` may be frozen, and if so gives it a
    /// state.
    pub(super) fn adopt(&mut self, tenant: &Arc<str>, cgroup: &Path) -> bool {
        let known = self.tenants.get(tenant);
        if known.is_some_and(|state| state.discovered.contains(cgroup)) {
            return true;
        }
        let cgroups = self.cgroups.as_ref();
        if !cgroups.is_ok_and(|all| all.may_freeze_discovered(cgroup, &self.settings)) {
            return false;
        }
        let state = self.tenants.entry(tenant.clone()).or_default();
        state.discovered.insert(cgroup.into());
        state.needs_enforcing |= !state.freezes.is_empty();
        true
    }

    /// Looks for a tenant that has not written yet, because the operator has named it.
    pub(super) fn adopt_by_name(&mut self, name: &str) {
        let cgroups = self.cgroups.as_ref().ok();
        let cgroups = cgroups.filter(|_| self.settings.policies.may_freeze_anybody());
        let found = cgroups.map(|all| all.discovered_tenants(&self.settings));
        for (tenant, cgroup) in found.into_iter().flatten() {
            if &*tenant == name {
                self.adopt(&tenant, &cgroup);
            }
        }
    }

    /// Forgets the cgroups that are gone or may no longer be frozen, and lifts their freezes.
    /// Policies are looked at again only if `has_config_changed`.
    pub(super) fn prune_discovered(&mut self, has_config_changed: bool) {
        let (Ok(cgroups), settings, now) = (&self.cgroups, &self.settings, monotonic()) else {
            return;
        };
        let states = self.tenants.values_mut();
        for state in states.filter(|state| !state.discovered.is_empty()) {
            state.kept_until = now + REMEMBERED_FOR;
            state.discovered.retain(|cgroup| match has_config_changed {
                true => cgroups.may_freeze_discovered(cgroup, settings),
                false => cgroups.hierarchy.exists(cgroup),
            });
            if state.discovered.is_empty() && state.id.is_none() {
                let why = "its cgroup is gone, or no policy lets it be frozen any more";
                state.lift(why, settings.dry_run, |_: &Reason| true);
            }
        }
    }
}
