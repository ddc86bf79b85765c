//! The routes for leases and for cleaning up the store.

mod cleaning;
mod model {
    pub(super) use awc_protocol::{leases::*, store::*};
}

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use awc_governor::Lane;
use axum::{
    Extension, Json,
    extract::{Path, State},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use utoipa_axum::routes;

use self::model::LeaseState;
use super::{
    Host,
    admission::Ticket,
    error::ApiError,
    repository::Owner,
    route::{Routes, Terms},
};
use crate::{
    storage::store::{LeaseError, Name, Phase, Status, StoreError, TenantStore},
    tenant::TenantId,
};

/// Somebody is waiting, and may be asking because the store is down.
const PATIENCE: Duration = Duration::from_secs(3);
const READS_AT_ONCE: usize = 8;

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let (read, write) = (Terms::lane(Lane::Read), Terms::lane(Lane::Write));
    routes
        .add(read, routes!(list_leases))
        .add(read, routes!(show_lease))
        .add(write, routes!(revoke_lease))
        .add(write, routes!(cleaning::remove_snapshot))
        .add(write, routes!(cleaning::gc))
}

/// The leases of the tenant's workspaces, on every host.
#[utoipa::path(get, path = "/v1/leases", responses((status = OK, body = model::Leases)))]
async fn list_leases(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Extension(ticket): Extension<Ticket>,
) -> Result<Json<model::Leases>, ApiError> {
    let store = &store(&host, &tenant, &ticket).await?;
    let read = |name: Name| async move {
        let status = store.chain(&name).status().await?;
        Ok::<_, StoreError>(status.and_then(|status| describe(&name, &status)))
    };
    let leases = stream::iter(store.workspaces().await?)
        .map(read)
        .buffered(READS_AT_ONCE);
    let leases: Vec<_> = leases.try_collect().await?;
    let leases = leases.into_iter().flatten().collect();
    Ok(Json(model::Leases { leases }))
}

/// One workspace's lease and head.
#[utoipa::path(
    get,
    path = "/v1/leases/{workspace}",
    params(("workspace" = String, Path)),
    responses((status = OK, body = model::Lease))
)]
async fn show_lease(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Extension(ticket): Extension<Ticket>,
    Path(name): Path<String>,
) -> Result<Json<model::Lease>, ApiError> {
    let name = name.parse().map_err(ApiError::invalid)?;
    let status = store(&host, &tenant, &ticket)
        .await?
        .chain(&name)
        .status()
        .await?;
    answer(name, status)
}

/// End a workspace's lease. Its holder keeps its files and can no longer publish.
#[utoipa::path(
    post,
    path = "/v1/leases/{workspace}/revoke",
    params(("workspace" = String, Path)),
    responses((status = OK, body = model::Lease))
)]
async fn revoke_lease(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Extension(ticket): Extension<Ticket>,
    Path(name): Path<String>,
) -> Result<Json<model::Lease>, ApiError> {
    let name = name.parse().map_err(ApiError::invalid)?;
    let entry = store(&host, &tenant, &ticket)
        .await?
        .chain(&name)
        .revoke()
        .await?;
    tracing::info!(%tenant, workspace = %name, "the lease {entry}");
    answer(
        name,
        Some(Status {
            entry,
            expires_at: 0,
        }),
    )
}

/// The request gives up its slot, since from here on it only waits for the store.
async fn store(host: &Host, tenant: &TenantId, ticket: &Ticket) -> Result<TenantStore, StoreError> {
    ticket.leave_slot();
    Ok(host
        .repository
        .tenant_store(tenant)
        .await?
        .retrying_for(PATIENCE))
}

fn answer(name: Name, status: Option<Status>) -> Result<Json<model::Lease>, ApiError> {
    let lease = status.and_then(|status| describe(&name, &status));
    Ok(Json(
        lease.ok_or(StoreError::from(LeaseError::Unknown(name)))?,
    ))
}

fn describe(name: &Name, status: &Status) -> Option<model::Lease> {
    let entry = &status.entry;
    let state = match entry.phase() {
        Phase::Held if status.time_left().is_some() => LeaseState::Active,
        Phase::Held => LeaseState::Expired,
        Phase::Released => LeaseState::Released,
        Phase::Revoked => LeaseState::Revoked,
        Phase::Removed => return None,
    };
    // The last moment that RFC 3339 can spell.
    let seconds = (status.expires_at / 1000).min(253_402_300_799);
    let expires = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    Some(model::Lease {
        workspace: name.to_string(),
        state,
        generation: entry.generation(),
        host: entry.host(),
        expires: (entry.phase() == Phase::Held)
            .then(|| humantime::format_rfc3339_seconds(expires).to_string()),
        head: entry.head()?.to_string(),
    })
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        awc_snapshot::Error::from(error).into()
    }
}
