//! The test of the configured store that `awc doctor` asks for.

use std::sync::Arc;

use awc_governor::Lane;
use axum::{Extension, Json, extract::State};
use utoipa_axum::routes;

use super::{
    Host,
    admission::Ticket,
    repository::Owner,
    route::{Leaves, Routes, Terms},
};
use crate::storage::store::{Finding, Verdict};
use awc_protocol::store::*;

impl From<Finding> for StoreCheck {
    fn from(finding: Finding) -> Self {
        let (required, fix) = match finding.verdict {
            Verdict::Works => (true, None),
            Verdict::Warning { fix } => (false, Some(fix)),
            Verdict::Broken { fix } => (true, Some(fix)),
        };
        Self {
            name: finding.name.into(),
            ok: fix.is_none(),
            required,
            detail: finding.detail,
            fix,
        }
    }
}

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let terms = Terms {
        operator_only: true,
        leaves: Leaves::Nothing,
        ..Terms::lane(Lane::Write)
    };
    routes.add(terms, routes!(check_store))
}

/// Try each kind of request that the daemon makes of its store, on one small object.
#[utoipa::path(post, path = "/v1/store/check", responses((status = OK, body = StoreChecks)))]
async fn check_store(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Extension(ticket): Extension<Ticket>,
) -> Json<StoreChecks> {
    ticket.leave_slot();
    let findings = crate::storage::store::diagnose(host.repository.tenant_store(&tenant)).await;
    let checks = findings.into_iter().map(Into::into).collect();
    Json(StoreChecks { checks })
}
