//! The routes for workspaces, with their documents.

use std::{io::ErrorKind, sync::Arc};

use awc_governor::Lane;
use axum::{
    Extension, Json,
    extract::{Path, State},
};
use utoipa_axum::routes;

use super::{
    Host,
    admission::Ticket,
    caller::Scope,
    error::ApiError,
    route::{Routes, Terms},
};
use crate::{
    storage::{
        store::Name,
        workspace::{Error, Request, Workspaces},
    },
    tenant::TenantId,
};
use awc_protocol::workspaces::*;
use awc_sys::peer::Peer;

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let (read, write) = (Terms::lane(Lane::Read), Terms::lane(Lane::Write));
    routes
        .add(read, routes!(list_workspaces))
        .add(write, routes!(mount))
        .add(read, routes!(enter))
        .add(write, routes!(unmount))
        .add(write, routes!(remove))
}

/// The workspaces on this host.
#[utoipa::path(get, path = "/v1/workspaces", responses((status = OK, body = Listing)))]
async fn list_workspaces(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<Listing>, ApiError> {
    answer(&host, ticket, move |all| {
        let workspaces = all.list(|tenant| scope.owns(tenant))?;
        Ok(Listing {
            workspaces: workspaces.into_iter().map(Into::into).collect(),
        })
    })
    .await
}

/// Mount a snapshot as a new workspace, or resume one.
#[utoipa::path(
    post,
    path = "/v1/workspaces/{name}/mount",
    params(("name" = String, Path)),
    request_body = Option<Mount>,
    responses((status = OK, body = Summary))
)]
async fn mount(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    Extension(tenant): Extension<TenantId>,
    Extension(peer): Extension<Peer>,
    Extension(ticket): Extension<Ticket>,
    body: Option<Json<Mount>>,
) -> Result<Json<Summary>, ApiError> {
    let Json(body) = body.unwrap_or_default();
    let request = Request {
        tenant,
        name: parse(&name)?,
        peer,
        at: body.at.map(Into::into),
        read_only: body.read_only,
    };
    answer(&host, ticket, move |all| {
        match &body.snapshot {
            Some(snapshot) => all.create(snapshot, &request),
            None => all.resume(&request),
        }
        .map(Into::into)
    })
    .await
}

/// Move the process that made this connection into a cgroup of the workspace.
#[utoipa::path(
    post,
    path = "/v1/workspaces/{name}/enter",
    params(("name" = String, Path)),
    responses((status = OK, body = Entered))
)]
async fn enter(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    Extension(tenant): Extension<TenantId>,
    Extension(peer): Extension<Peer>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<Entered>, ApiError> {
    let name = parse(&name)?;
    super::containment::admit(&host, &tenant).await?;
    answer(&host, ticket, move |all| {
        let mount = all.enter(&tenant, &name, &peer)?;
        Ok(Entered {
            path: mount.point.to_string_lossy().into(),
            device: mount.device.as_stat(),
            warning: all.warning(&tenant, &name),
        })
    })
    .await
}

/// Unmount a workspace, keeping its changes.
#[utoipa::path(
    post,
    path = "/v1/workspaces/{name}/unmount",
    params(("name" = String, Path)),
    responses((status = OK, body = Summary))
)]
async fn unmount(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    Extension(tenant): Extension<TenantId>,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<Summary>, ApiError> {
    let name = parse(&name)?;
    answer(&host, ticket, move |all| {
        all.unmount(&tenant, &name).map(Into::into)
    })
    .await
}

/// Unmount a workspace and delete it.
#[utoipa::path(
    post,
    path = "/v1/workspaces/{name}/remove",
    params(("name" = String, Path)),
    request_body = Option<Remove>,
    responses((status = OK, body = Removed))
)]
async fn remove(
    State(host): State<Arc<Host>>,
    Path(name): Path<String>,
    Extension(tenant): Extension<TenantId>,
    Extension(ticket): Extension<Ticket>,
    body: Option<Json<Remove>>,
) -> Result<Json<Removed>, ApiError> {
    let (parsed, Json(body)) = (parse(&name)?, body.unwrap_or_default());
    answer(&host, ticket, move |all| {
        let discarded = all.remove(&tenant, &parsed, body.discard)?;
        Ok(Removed { name, discarded })
    })
    .await
}

pub(super) fn parse(name: &str) -> Result<Name, ApiError> {
    name.parse().map_err(ApiError::invalid)
}

pub(super) async fn answer<T: Send + 'static>(
    host: &Host,
    ticket: Ticket,
    work: impl FnOnce(&Workspaces) -> Result<T, Error> + Send + 'static,
) -> Result<Json<T>, ApiError> {
    let workspaces = host.workspaces.ready().await?;
    Ok(Json(ticket.blocking(move || work(&workspaces)).await??))
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal.into(),
            Error::Reserve(shortage) => shortage.into(),
            Error::Snapshot(error) => error.into(),
            Error::Store(error) => error.into(),
            Error::Repository(error) => error.into(),
            Error::Missing(_) => Self::not_found(error),
            Error::Exists(_)
            | Error::NotMounted(_)
            | Error::MountedOtherwise(_)
            | Error::Busy { .. }
            | Error::Lingering(_)
            | Error::Occupied(_)
            | Error::Unsaved(_)
            | Error::Tangled(_)
            | Error::Condemned(_) => Self::conflict(error),
            Error::CheckpointLost(..) | Error::BaseLost(..) => Self::data_loss(error),
            Error::Place(_) | Error::Unusable(_) | Error::Unattachable(..) => Self::invalid(error),
            Error::NotOwned | Error::NotFreezable(_) => Self::permission_denied(error),
            Error::Unavailable(_) | Error::Lower(_) | Error::Base(_) => Self::unavailable(error),
            Error::System(ref cause) if cause.kind() == ErrorKind::StorageFull => {
                Self::unavailable(error)
            }
            Error::Damaged { .. }
            | Error::Caller(_)
            | Error::Cgroup(_)
            | Error::Freeze(_)
            | Error::Overlay(_)
            | Error::System(_) => Self::internal(error),
        }
    }
}
