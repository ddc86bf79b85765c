//! The cache's status, prefetch and pins.

use std::sync::Arc;

use axum::{Extension, Json, extract::State};

use super::{Owner, model};
use crate::{
    api::{Host, admission::Ticket, caller::Scope, error::ApiError},
    storage::{
        cache::{Segment, TenantStatus, Usage},
        repository::{Part, Status},
    },
};
use awc_snapshot::SnapshotId;

/// What the cache holds for each tenant.
#[utoipa::path(get, path = "/v1/cache", operation_id = "cache", responses((status = OK, body = model::Cache)))]
pub(super) async fn status(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
) -> Json<model::Cache> {
    let status = host.repository.status();
    let cache = &status.cache;
    // These can name another tenant's directory.
    let problems = [
        ("nothing is being cached", &cache.scan_error),
        ("the index is not being saved", &cache.index_error),
    ];
    let warnings =
        problems
            .into_iter()
            .filter_map(|(problem, cause)| match (&scope, cause.as_ref()?) {
                (Scope::All, cause) => Some(format!("{problem}: {cause}")),
                _ => Some(problem.into()),
            });
    let shown = (cache.tenants.iter()).filter(|own| scope.includes(own.tenant.as_str()));
    Json(model::Cache {
        max_bytes: host.config.repository.cache.max_bytes,
        reconciled: cache.reconciled,
        warnings: warnings.collect(),
        tenants: shown.map(|own| tenant(own, &status)).collect(),
    })
}

pub(super) fn tenant(own: &TenantStatus, status: &Status) -> model::TenantCache {
    let counters = own.counters;
    let pins = own.pins.iter().map(|pin| model::Pin {
        name: pin.name.clone(),
        bytes: pin.size.bytes,
    });
    model::TenantCache {
        name: own.tenant.to_string(),
        allocated_bytes: own.allocated_bytes,
        segments: Segment::ALL
            .map(|segment| (segment.label().into(), own.segment(segment).bytes))
            .into(),
        quarantined_bytes: own.quarantined_bytes,
        pins: pins.collect(),
        hits: counters.memory_hits + counters.disk_hits,
        misses: counters.misses,
        failed_reads: counters.failed_reads,
        corrupt_objects: counters.corrupt,
        fetched_bytes: counters.fetched.bytes,
        evicted_bytes: counters.evicted.bytes,
        cache_written_bytes: counters.written_bytes,
        store_written_bytes: status
            .store_written_bytes
            .get(&own.tenant)
            .copied()
            .unwrap_or(0),
    }
}

/// Bring a snapshot into the cache.
#[utoipa::path(post, path = "/v1/cache/prefetch", request_body = model::Part, responses((status = OK, body = model::Covered)))]
pub(super) async fn prefetch(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Json(part): Json<model::Part>,
) -> Result<Json<model::Covered>, ApiError> {
    ticket.leave_slot();
    let warmed = (host.repository).prefetch(&tenant, part.into(), ticket.progress());
    Ok(covered(warmed.await?))
}

/// Bring a snapshot into the cache, and keep it there.
#[utoipa::path(post, path = "/v1/cache/pin", request_body = model::Part, responses((status = OK, body = model::Covered)))]
pub(super) async fn pin(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Json(part): Json<model::Part>,
) -> Result<Json<model::Covered>, ApiError> {
    ticket.leave_slot();
    Ok(covered(host.repository.pin(&tenant, part.into()).await?))
}

/// Take away a pin, given as it was made.
#[utoipa::path(post, path = "/v1/cache/unpin", request_body = model::Part, responses((status = OK, body = model::Unpinned)))]
pub(super) async fn unpin(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Json(part): Json<model::Part>,
) -> Result<Json<model::Unpinned>, ApiError> {
    let pin = Part::from(part).pin_name();
    host.repository.unpin(&tenant, &pin).await?;
    Ok(Json(model::Unpinned { pin }))
}

fn covered((id, size): (SnapshotId, Usage)) -> Json<model::Covered> {
    Json(model::Covered {
        snapshot: id.to_string(),
        blocks: size.objects,
        bytes: size.bytes,
    })
}

impl From<model::Part> for Part {
    fn from(model::Part { snapshot, path }: model::Part) -> Self {
        Self { snapshot, path }
    }
}
