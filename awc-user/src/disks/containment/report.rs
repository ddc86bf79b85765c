//! What the warden publishes.

use super::{Both, Hold, Limits};
use crate::tenant::TenantId;

#[derive(Debug, Default)]
pub(crate) struct Report {
    pub(super) is_recovered: bool,
    pub has_project_quotas: bool,
    /// Whether the probes count writes to the state volume.
    pub has_probes: bool,
    /// Why nothing can be frozen, if that is so.
    pub no_cgroups: Option<String>,
    pub dry_run: bool,
    /// For every tenant with a workspace, while the state volume is at level 4 or 5.
    pub warning: Option<String>,
    pub tenants: Vec<Standing>,
}

/// One tenant that has workspaces, or cgroups that may be frozen.
#[derive(Clone, Debug)]
pub(crate) struct Standing {
    pub tenant: TenantId,
    /// The first reason that it is frozen for, or would be but for a dry run.
    pub hold: Option<Hold>,
    pub is_frozen: bool,
    /// Kept only for a tenant that has a limit.
    pub used: Option<Both<u64>>,
    pub limits: Limits,
    /// About other volumes that it has written to.
    pub warnings: Vec<String>,
}

impl Standing {
    pub(crate) fn message(&self) -> Option<String> {
        Some(self.hold.as_ref()?.reason.explain(!self.is_frozen))
    }
}
