//! Listing, verifying and copying snapshots.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::{Path, State},
};

use super::{Owner, model, transfers::PASS_BUFFERS};
use crate::{
    api::{Host, admission::Ticket, error::ApiError},
    storage::{
        repository::{Listed, Target},
        store::IfTaken,
    },
    tenant::TenantId,
};
use awc_snapshot::Published;

/// Someone is waiting for a listing, so it gives up on each read sooner than a mount does.
const LIST_PATIENCE: Duration = Duration::from_secs(3);

/// The tenant's snapshots.
#[utoipa::path(get, path = "/v1/snapshots", operation_id = "snapshots", responses((status = OK, body = model::Snapshots)))]
pub(super) async fn list(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
) -> Result<Json<model::Snapshots>, ApiError> {
    let listed = host.repository.list(&tenant, LIST_PATIENCE).await?;
    let snapshots = listed.into_iter().map(describe).collect();
    Ok(Json(model::Snapshots { snapshots }))
}

fn describe(Listed { id, name, manifest }: Listed) -> model::Snapshot {
    let read = manifest.as_ref().ok();
    model::Snapshot {
        snapshot: id.map(|id| id.to_string()),
        name: name.map(|name| name.to_string()),
        created: read.map(|read| humantime::format_rfc3339_seconds(read.created()).to_string()),
        objects: read.map(|read| read.objects()),
        bytes: read.map(|read| read.bytes()),
        error: manifest.err().map(|error| error.to_string()),
    }
}

/// Read all of a snapshot from the store, and check every hash.
#[utoipa::path(
    get,
    path = "/v1/snapshots/{snapshot}/verify",
    params(("snapshot" = String, Path, description = "A name or an id.")),
    responses((status = OK, body = model::Covered))
)]
pub(super) async fn verify(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Path(snapshot): Path<String>,
) -> Result<Json<model::Covered>, ApiError> {
    ticket.leave_slot();
    let charge = move |bytes| ticket.grow(PASS_BUFFERS.min(bytes));
    let (id, verified) = host.repository.verify(&tenant, &snapshot, charge).await?;
    Ok(Json(model::Covered {
        snapshot: id.to_string(),
        blocks: verified.blocks,
        bytes: verified.bytes,
    }))
}

/// Give another tenant a copy of its own.
#[utoipa::path(
    post,
    path = "/v1/snapshots/{snapshot}/copy",
    params(("snapshot" = String, Path, description = "A name or an id.")),
    request_body = model::CopyTo,
    responses((status = OK, body = model::Published))
)]
pub(super) async fn copy(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(from): Owner,
    Path(snapshot): Path<String>,
    Json(to): Json<model::CopyTo>,
) -> Result<Json<model::Published>, ApiError> {
    let tenant = to.to_tenant.parse().map_err(ApiError::invalid)?;
    let target = target(tenant, to.name.as_ref().unwrap_or(&snapshot), to.replace)?;
    ticket.leave_slot();
    let copy = host
        .repository
        .copy(&from, &snapshot, target.clone())
        .await?;
    Ok(Json(published(&target, &copy)))
}

pub(super) fn target(tenant: TenantId, name: &str, replace: bool) -> Result<Target, ApiError> {
    Ok(Target {
        tenant,
        name: name.parse().map_err(ApiError::invalid)?,
        if_taken: if replace {
            IfTaken::Replace
        } else {
            IfTaken::Refuse
        },
    })
}

pub(super) fn published(target: &Target, snapshot: &Published) -> model::Published {
    model::Published {
        snapshot: snapshot.id.to_string(),
        name: target.name.to_string(),
        tenant: target.tenant.to_string(),
        objects: snapshot.manifest.objects(),
        bytes: snapshot.manifest.bytes(),
        stored_bytes: snapshot.stored_bytes,
        dropped: Vec::new(),
    }
}
