//! Listing the operations under way, and waiting for one.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{consult, model, payload_of, stopping};
use crate::{
    api::{Host, admission::Ticket, caller::Scope, error::ApiError, repository::Owner},
    history::{Facts, Record, Stage, rfc3339},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Patience {
    /// Answer once it has ended, or after this long.
    wait_ms: Option<u64>,
}

/// From its entry in the index.
pub(in crate::api) fn operation(entry: Record) -> model::Operation {
    let facts: Facts = serde_json::from_str(&entry.data).unwrap_or_default();
    model::Operation {
        payload: payload_of(&entry),
        id: entry.operation.unwrap_or_default(),
        tenant: entry.tenant,
        action: entry.action,
        target: facts.target,
        state: facts.state.into(),
        started_at: rfc3339(facts.started_at),
        ended_at: (facts.state != Stage::Running).then(|| rfc3339(entry.at)),
        done_bytes: facts.done_bytes,
    }
}

/// The operations under way, oldest first.
#[utoipa::path(get, path = "/v1/operations", responses((status = OK, body = model::Operations)))]
pub(super) async fn list_operations(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
) -> Json<model::Operations> {
    let running = host.admission.running.all();
    let shown = running.iter().filter(|own| scope.owns(&own.tenant));
    let operations = shown.map(|own| operation(own.entry())).collect();
    Json(model::Operations { operations })
}

/// One operation, with its result if it has ended.
#[utoipa::path(
    get,
    path = "/v1/operations/{id}",
    params(("id" = String, Path), Patience),
    responses((status = OK, body = model::Operation))
)]
pub(super) async fn wait(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Path(id): Path<String>,
    Query(Patience { wait_ms }): Query<Patience>,
) -> Result<Json<model::Operation>, ApiError> {
    let id = id.trim().to_ascii_lowercase();
    let running = host.admission.running.find(&id);
    if let Some(running) = running.filter(|own| scope.owns(&own.tenant)) {
        if let Some(patience) = wait_ms.map(Duration::from_millis) {
            let _waiting = ticket.step_aside(&tenant)?;
            tokio::select! {
                _ = tokio::time::timeout(patience, running.end.wait()) => {}
                _ = host.history.stopping.wait() => return Err(stopping()),
            }
        }
        return Ok(Json(operation(running.entry())));
    }
    let entry = consult(&host, &ticket, move |_, all| all.operation(&id)).await?;
    let is_own = |entry: &Record| entry.tenant.parse().is_ok_and(|owner| scope.owns(&owner));
    let mut found = entry.filter(is_own).map(operation).ok_or_else(|| {
        ApiError::not_found(
            "there is no such operation; it may be past history.operation_retention, and `awc operations` lists those under way",
        )
    })?;
    // Only an earlier daemon can have left it so.
    if found.state == model::Stage::Running {
        found.state = model::Stage::Interrupted;
    }
    Ok(Json(found))
}
