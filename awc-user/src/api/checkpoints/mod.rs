//! The routes that save a workspace, and those that read one or its lineage.

pub(crate) mod reading;

use std::sync::Arc;

use awc_governor::Lane;
use axum::{
    Extension, Json,
    extract::{Path, State},
    http::HeaderMap,
};
use utoipa_axum::routes;

use super::{
    Host,
    admission::Ticket,
    error::ApiError,
    repository::UPLOAD_BUFFERS,
    route::{Routes, Terms},
    workspaces::{answer, parse},
};
use crate::{
    storage::{
        repository,
        store::IfTaken,
        workspace::{Error, Order},
    },
    tenant::TenantId,
};
use awc_protocol::{IDEMPOTENCY_KEY, checkpoints::*};

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let (read, write) = (Terms::lane(Lane::Read), Terms::lane(Lane::Write));
    routes
        .add(write.operation(), routes!(checkpoint))
        .add(write, routes!(attach))
        .add(read.operation(), routes!(reading::export_workspace))
        .add(read, routes!(reading::diff))
        .add(read, routes!(reading::log))
}

/// Publish a workspace's state as a snapshot. It stays mounted.
#[utoipa::path(
    post,
    path = "/v1/workspaces/{name}/checkpoint",
    params(("name" = String, Path)),
    request_body = Option<Save>,
    responses((status = OK, body = Receipt))
)]
async fn checkpoint(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    Extension(tenant): Extension<TenantId>,
    Extension(ticket): Extension<Ticket>,
    headers: HeaderMap,
    body: Option<Json<Save>>,
) -> Result<Json<Receipt>, ApiError> {
    let (name, Json(body)) = (parse(&name)?, body.unwrap_or_default());
    if body.keep_head && body.name.is_none() {
        return Err(ApiError::invalid(
            "a checkpoint that keeps the head needs a name; give one",
        ));
    }
    let if_taken = if body.replace {
        IfTaken::Replace
    } else {
        IfTaken::Refuse
    };
    let order = Order {
        name: (body.name.as_deref().map(parse).transpose()?).map(|name| (name, if_taken)),
        moves_head: !body.keep_head,
        progress: Box::new(ticket.progress()),
        key: headers
            .get(IDEMPOTENCY_KEY)
            .and_then(|key| key.to_str().ok().map(Into::into)),
    };
    // It may queue for the workspace's turn, and has no buffers until then.
    ticket.leave_slot();
    let (waiting, charged) = (host.admission.waiters.claim(&tenant, 1)?, ticket.clone());
    let on_start = move || {
        drop(waiting);
        charged.grow(UPLOAD_BUFFERS);
    };
    let way_out =
        format!("`awc export {name} -o FILE` saves it all, and needs no space on this volume");
    let workspaces = host.workspaces.ready().await?;
    let saved = ticket
        .blocking(move || workspaces.checkpoint(&tenant, &name, &order, on_start))
        .await?;
    saved
        .map(|r| Json(r.into()))
        .map_err(|error| match error.unwrapped() {
            error @ (Error::Reserve(_)
            | Error::Repository(
                repository::Error::Reserve(_)
                | repository::Error::StoreFull { .. }
                | repository::Error::Snapshot(awc_snapshot::Error::Limit(_)),
            )) => ApiError::from(error).adding(&way_out),
            error => error.into(),
        })
}

/// Have the workspace's checkpoints freeze a container's cgroup too.
#[utoipa::path(
    post,
    path = "/v1/workspaces/{name}/attach",
    params(("name" = String, Path)),
    request_body = Attach,
    responses((status = OK, body = Attached))
)]
async fn attach(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    Extension(tenant): Extension<TenantId>,
    Extension(ticket): Extension<Ticket>,
    Json(body): Json<Attach>,
) -> Result<Json<Attached>, ApiError> {
    let name = parse(&name)?;
    answer(&host, ticket, move |all| {
        let cgroups = all.attach(&tenant, &name, &body.cgroup, !body.detach)?;
        Ok(Attached { cgroups })
    })
    .await
}
