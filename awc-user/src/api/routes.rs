//! The API's routes.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{FromRequestParts, Query, State},
    http::{Uri, request::Parts},
    routing::get,
};
use serde::Deserialize;
use tokio::task::spawn_blocking;

use super::{
    Host,
    caller::{Caller, Scope},
    error::ApiError,
    model, views,
};

/// A level is published before its top writers are known. Status waits this long for them.
const JOURNAL_WAIT: Duration = Duration::from_millis(200);

pub(super) fn router(host: Arc<Host>) -> Router {
    Router::new()
        .route("/v1/status", get(status))
        .route("/v1/tenants", get(tenants))
        .route("/v1/devices", get(devices))
        .fallback(|uri: Uri| async move {
            ApiError::not_found(format!(
                "no route {}; check that awc and awcd are the same version",
                uri.path()
            ))
        })
        .with_state(host)
}

#[derive(Deserialize)]
struct ActingFor {
    tenant: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Scope {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        let caller = parts.extensions.get::<Result<Caller, ApiError>>().cloned();
        let caller = caller.ok_or_else(|| ApiError::internal("the connection has no caller"))??;
        let Query(ActingFor { tenant }) =
            Query::try_from_uri(&parts.uri).map_err(ApiError::invalid)?;
        caller.scope(tenant)
    }
}

async fn status(State(host): State<Arc<Host>>, scope: Scope) -> Json<model::Status> {
    let report = host.report.borrow().clone();
    let mut journal = host.journal.clone();
    let recorded = journal.wait_for(|journal| journal.count >= report.transitions);
    drop(tokio::time::timeout(JOURNAL_WAIT, recorded).await);
    Json(views::status(&host, &report, &scope))
}

async fn tenants(
    State(host): State<Arc<Host>>,
    scope: Scope,
) -> Result<Json<model::Tenants>, ApiError> {
    let tenants = spawn_blocking(move || views::tenants(&host, &scope));
    tenants.await.map(Json).map_err(ApiError::internal)
}

async fn devices(
    State(host): State<Arc<Host>>,
    _: Scope,
) -> Result<Json<model::Devices>, ApiError> {
    let devices = spawn_blocking(move || views::devices(&host));
    devices.await.map(Json).map_err(ApiError::internal)
}
