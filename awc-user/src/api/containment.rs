//! The routes of containment, with their documents, its rows of `awc limits` and its metrics.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use awc_governor::Lane;
use axum::{
    Extension, Json,
    extract::{Path, Query, State},
};
use serde::Deserialize;
use tokio::time::timeout;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::{
    Host,
    admission::Ticket,
    caller::{Caller, Scope},
    error::ApiError,
    exposition::Exposition,
    route::{Routes, Terms},
};
use crate::{
    disks::containment::{Error, Reason, Report, Resource, Standing},
    tenant::TenantId,
};
use awc_protocol::containment::*;

/// How long a refusal waits for fresh figures, from a disk that may be hung.
const FRESH_FIGURES: Duration = Duration::from_secs(10);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Wanted {
    bytes: u64,
    /// The `st_dev` of a file that is not in a workspace.
    device: Option<u64>,
    #[param(ignore)]
    tenant: Option<String>,
}

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let cheap = Terms::lane(Lane::Cheap);
    let operators = Terms {
        operator_only: true,
        ..cheap
    };
    routes
        .add(cheap, routes!(show_containment))
        .add(cheap, routes!(ask_for_room))
        .add(operators, routes!(freeze))
        .add(operators, routes!(thaw))
}

/// Each tenant's use of its limits, and why it is frozen if it is.
#[utoipa::path(get, path = "/v1/containment", responses((status = OK, body = Overview)))]
async fn show_containment(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
) -> Json<Overview> {
    Json(overview(&*host.containment.recovered().await, &scope))
}

/// Whether the tenant may take so many bytes in one call. A yes keeps them for it for a second.
#[utoipa::path(get, path = "/v1/containment/room", params(Wanted), responses((status = OK, body = Room)))]
async fn ask_for_room(
    State(host): State<Arc<Host>>,
    Query(wanted): Query<Wanted>,
    Extension(caller): Extension<Caller>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<Room>, ApiError> {
    let tenant = caller.tenant(wanted.tenant.as_deref())?;
    let _waiter = ticket.step_aside(&tenant)?;
    let verdict = host
        .containment
        .ask(tenant, wanted.device, wanted.bytes.max(1));
    let late = |_| ApiError::unavailable("the volume does not answer; see `awc status`");
    let reason = timeout(FRESH_FIGURES, verdict).await.map_err(late)?.err();
    drop(reason.as_ref().map(Reason::refusal));
    Ok(Json(Room {
        granted: reason.is_none(),
        over_limit: matches!(reason, Some(Reason::Upper { .. })),
        message: reason.map(|reason| reason.explain_refusal_of(wanted.bytes)),
    }))
}

/// Freeze a tenant until it is thawed by hand.
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/freeze",
    params(("tenant" = String, Path)),
    responses((status = OK, body = Contained))
)]
async fn freeze(
    State(host): State<Arc<Host>>,
    Path(tenant): Path<String>,
) -> Result<Json<Contained>, ApiError> {
    order(&host, &tenant, true).await
}

/// Thaw a tenant, whatever froze it.
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/thaw",
    params(("tenant" = String, Path)),
    responses((status = OK, body = Contained))
)]
async fn thaw(
    State(host): State<Arc<Host>>,
    Path(tenant): Path<String>,
) -> Result<Json<Contained>, ApiError> {
    order(&host, &tenant, false).await
}

async fn order(host: &Host, tenant: &str, is_frozen: bool) -> Result<Json<Contained>, ApiError> {
    let tenant = tenant.parse().map_err(ApiError::invalid)?;
    match host.containment.order(tenant, is_frozen).await {
        Ok(standing) => Ok(Json(contained(&standing))),
        Err(error @ Error::Unknown(_)) => Err(ApiError::not_found(error)),
        Err(error) => Err(ApiError::unavailable(error)),
    }
}

/// Refuses a frozen tenant's next command. One that gets in for want of an answer is frozen there.
pub(super) async fn admit(host: &Host, tenant: &TenantId) -> Result<(), ApiError> {
    let verdict = timeout(FRESH_FIGURES, host.containment.ask(tenant.clone(), None, 0)).await;
    let Ok(Err(reason)) = verdict else {
        return Ok(());
    };
    let message = format!("{tenant} is {}", reason.explain(false));
    Err(match reason.refusal() {
        Some(refusal) => ApiError::from(refusal).saying(message),
        None => ApiError::conflict(message),
    })
}

pub(super) fn overview(report: &Report, scope: &Scope) -> Overview {
    let shown = || {
        report
            .tenants
            .iter()
            .filter(|standing| scope.owns(&standing.tenant))
    };
    let warnings = report
        .warning
        .iter()
        .chain(shown().flat_map(|standing| &standing.warnings));
    let mut warnings = Vec::from_iter(warnings.cloned());
    warnings.sort_unstable();
    warnings.dedup();
    Overview {
        mode: if report.has_project_quotas {
            "project_quota"
        } else {
            "measured"
        }
        .into(),
        dry_run: report.dry_run,
        warnings,
        tenants: shown().map(contained).collect(),
    }
}

fn contained(standing: &Standing) -> Contained {
    let hold = standing.hold.as_ref();
    let since = hold.map(|hold| SystemTime::UNIX_EPOCH + Duration::from_secs(hold.since));
    let limit = |resource: Resource| Some(standing.limits[resource].as_ref()?.most);
    Contained {
        name: standing.tenant.to_string(),
        frozen: standing.is_frozen,
        reason: hold.map(|hold| hold.reason.label().into()),
        message: standing.message(),
        since: since.map(|since| humantime::format_rfc3339_seconds(since).to_string()),
        upper_bytes: standing.used.map(|used| used.bytes),
        upper_inodes: standing.used.map(|used| used.inodes),
        max_upper_bytes: limit(Resource::Bytes),
        max_upper_inodes: limit(Resource::Inodes),
    }
}

/// Whether the limits on uppers are enforced, and how, or why not.
pub(super) fn enforcement(report: &Report) -> (bool, &'static str) {
    match () {
        () if report.dry_run => (false, "only reported, because of pressure.dry_run"),
        () if report.has_project_quotas => (true, "project quota: refuses the write"),
        () if report.no_cgroups.is_some() => (false, "cgroups cannot be frozen; see `awc doctor`"),
        () if report.has_probes => (true, "measured: freezes the tenant"),
        () => (true, "measured by scans alone: freezes the tenant"),
    }
}

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let tenants = overview(&host.containment.report(), &Scope::All).tenants;
    let mut family = out.family(
        "awc_tenant_frozen",
        "gauge",
        "1 while the tenant is frozen.",
    );
    for tenant in tenants.iter().filter(|tenant| tenant.frozen) {
        let reason = tenant.reason.as_deref().unwrap_or_default();
        family.series(&[("tenant", &tenant.name), ("reason", reason)], 1);
    }
    let mut gauge = |name, help, value: fn(&Contained) -> Option<u64>| {
        let mut family = out.family(name, "gauge", help);
        for (tenant, value) in tenants
            .iter()
            .filter_map(|tenant| Some((tenant, value(tenant)?)))
        {
            family.series(&[("tenant", &tenant.name)], value);
        }
    };
    gauge(
        "awc_tenant_upper_bytes",
        "What its uppers hold, if it has a limit.",
        |tenant| tenant.upper_bytes,
    );
    gauge(
        "awc_tenant_upper_inodes",
        "Inodes in its uppers, if it has a limit.",
        |tenant| tenant.upper_inodes,
    );
    gauge(
        "awc_tenant_upper_limit_bytes",
        "What its uppers may hold.",
        |tenant| tenant.max_upper_bytes,
    );
}
