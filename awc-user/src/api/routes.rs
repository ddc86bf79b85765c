//! The API's routes, and the terms on which each is admitted.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use awc_governor::Lane;
use axum::{Extension, Json, Router, extract::State};
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use super::{
    Host,
    admission::Ticket,
    caller::{Caller, Scope},
    error::ApiError,
    model,
    route::{Routes, Terms},
    views,
};

/// A level is published before its top writers are known. Status waits this long for them.
const JOURNAL_WAIT: Duration = Duration::from_millis(200);

const CHEAP: Terms = Terms::lane(Lane::Cheap);
const READ: Terms = Terms::lane(Lane::Read);
const OPERATOR_WRITE: Terms = Terms {
    operator_only: true,
    ..Terms::lane(Lane::Write)
};

static DOCUMENT: OnceLock<OpenApi> = OnceLock::new();

pub(super) fn router(host: Arc<Host>) -> Router {
    let routes = super::repository::routes(Routes::new(host.admission.clone()));
    let routes = super::history::routes(routes);
    let routes = super::leases::routes(routes);
    let routes = super::checkpoints::routes(routes);
    let routes = super::containment::routes(routes);
    let routes = super::store_check::routes(routes);
    let (router, document) = super::workspaces::routes(routes)
        .add(CHEAP, routes!(status))
        .add(READ, routes!(tenants))
        .add(READ, routes!(devices))
        .add(READ, routes!(limits))
        .add(READ, routes!(openapi))
        .add(OPERATOR_WRITE, routes!(compact))
        .finish();
    DOCUMENT.get_or_init(|| document);
    router.with_state(host)
}

pub(super) fn status_only(host: Arc<Host>) -> Router {
    let routes = Routes::new(host.admission.clone()).add(CHEAP, routes!(status));
    let router = routes.finish().0.fallback(async || no_socket());
    router.with_state(host)
}

pub(super) fn no_socket() -> ApiError {
    ApiError::unavailable(
        "awcd cannot create its socket yet, and until then answers only `sudo awc status`; free some space and inodes on the socket's volume",
    )
}

/// The ladder of every watched volume, the probes and the state database.
#[utoipa::path(get, path = "/v1/status", responses((status = OK, body = model::Status)))]
async fn status(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
) -> Json<model::Status> {
    let report = host.report.borrow().clone();
    let mut journal = host.journal.clone();
    let recorded = journal.wait_for(|journal| journal.count >= report.transitions);
    drop(tokio::time::timeout(JOURNAL_WAIT, recorded).await);
    Json(views::status(&host, &report, &scope))
}

/// Who reads and writes what.
#[utoipa::path(get, path = "/v1/tenants", responses((status = OK, body = model::Tenants)))]
async fn tenants(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<model::Tenants>, ApiError> {
    (ticket.sampling(move || Json(views::tenants(&host, &scope)))).await
}

/// Each block device's traffic and latency.
#[utoipa::path(get, path = "/v1/devices", responses((status = OK, body = model::Devices)))]
async fn devices(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<model::Devices>, ApiError> {
    ticket.sampling(move || Json(views::devices(&host))).await
}

/// Each limit: its value, source and use, and how it is enforced.
#[utoipa::path(get, path = "/v1/limits", responses((status = OK, body = model::Limits)))]
async fn limits(
    State(host): State<Arc<Host>>,
    Extension(caller): Extension<Caller>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<model::Limits>, ApiError> {
    (ticket.sampling(move || Json(super::limits::list(&host, &caller, &scope)))).await
}

/// This document.
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = OK, body = Object)))]
async fn openapi() -> Json<Option<&'static OpenApi>> {
    Json(DOCUMENT.get())
}

/// Empty the state database's log, and give its unused space back.
#[utoipa::path(
    post,
    path = "/v1/state/compact",
    request_body = Option<model::Compact>,
    responses((status = OK, body = model::Compacted))
)]
async fn compact(
    State(host): State<Arc<Host>>,
    request: Option<Json<model::Compact>>,
) -> Result<Json<model::Compacted>, ApiError> {
    let Json(request) = request.unwrap_or_default();
    let done = host.state.compact(request.checkpoint_only).await?;
    Ok(Json(model::Compacted {
        bytes_before: done.bytes_before,
        bytes_after: done.bytes_after,
        log_emptied: done.log_emptied,
    }))
}
