//! Removing a snapshot, and collecting garbage.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::{Path, State},
};

use super::model;
use crate::{
    api::{Host, admission::Ticket, error::ApiError, repository::Owner},
    storage::store::{Kept, Sweep},
};

const ABANDON_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Take a snapshot and its name out of use. `gc` deletes its data once no workspace needs it.
#[utoipa::path(
    post,
    path = "/v1/snapshots/{snapshot}/remove",
    params(("snapshot" = String, Path, description = "A name or an id.")),
    responses((status = OK, body = model::RemovedSnapshot))
)]
pub(super) async fn remove_snapshot(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Extension(ticket): Extension<Ticket>,
    Path(snapshot): Path<String>,
) -> Result<Json<model::RemovedSnapshot>, ApiError> {
    ticket.leave_slot();
    let snapshot = host
        .repository
        .remove(&tenant, &snapshot)
        .await?
        .to_string();
    tracing::info!(%tenant, %snapshot, "removed");
    Ok(Json(model::RemovedSnapshot { snapshot }))
}

/// Delete the tenant's objects that no snapshot or workspace needs.
#[utoipa::path(
    post,
    path = "/v1/gc",
    request_body = Option<model::Collect>,
    responses((status = OK, body = model::Collected))
)]
pub(super) async fn gc(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Extension(ticket): Extension<Ticket>,
    body: Option<Json<model::Collect>>,
) -> Result<Json<model::Collected>, ApiError> {
    let Json(body) = body.unwrap_or_default();
    let sweep = Sweep {
        dry_run: body.dry_run,
        abandon_after: body
            .abandon_after_seconds
            .map_or(ABANDON_AFTER, Duration::from_secs),
    };
    ticket.leave_slot();
    let collected = host.repository.collect(&tenant, sweep).await?;
    let describe = |Kept {
                        snapshot,
                        workspace,
                        pin,
                    }| {
        let (host, pin) = pin.unzip();
        model::Kept {
            snapshot: snapshot.to_string(),
            workspace,
            host,
            pin,
        }
    };
    Ok(Json(model::Collected {
        dry_run: sweep.dry_run,
        snapshots: collected.snapshots,
        packs: collected.packs,
        staging_files: collected.staging_files,
        bytes: collected.bytes,
        versioned: collected.is_versioned,
        unfinished_uploads: collected.unfinished,
        kept: collected.kept.into_iter().map(describe).collect(),
    }))
}
