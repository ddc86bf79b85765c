//! The metrics of frozen tenants, and of what tenants' uppers hold.

use awc_protocol::containment::TenantContainment;

use super::exposition::{Column, Exposition, columns};
use crate::service::{Host, Scope, containment::overview};

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let tenants = overview(&host.containment.report(), &Scope::All).tenants;
    let mut family = out.family("awc_tenant_frozen", "1 while the tenant is frozen.");
    for tenant in tenants.iter().filter(|tenant| tenant.frozen) {
        let reason = tenant.reason.as_deref().unwrap_or_default();
        family.series(&[("tenant", &tenant.name), ("reason", reason)], 1);
    }
    let rows = tenants.iter().map(|own| ([("tenant", &*own.name)], own));
    out.table(UPPERS, rows);
}

const UPPERS: &[Column<TenantContainment, u64>] = columns! {
    "awc_tenant_upper_bytes" = |tenant| tenant.upper_bytes,
        "What the tenant's uppers hold, if it has a limit.";
    "awc_tenant_upper_inodes" = |tenant| tenant.upper_inodes,
        "Inodes in the tenant's uppers, if it has a limit.";
    "awc_tenant_upper_limit_bytes" = |tenant| tenant.max_upper_bytes,
        "What the tenant's uppers may hold.";
};
