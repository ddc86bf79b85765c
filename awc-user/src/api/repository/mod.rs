//! The routes and metrics of snapshots and the cache.

mod cache;
mod error;
mod limits;
mod metrics;
mod model {
    pub(super) use awc_protocol::{cache::*, snapshots::*};
}
mod snapshots;
mod transfers;

use std::sync::Arc;

use awc_governor::Lane;
use axum::{
    extract::{FromRequestParts, Query},
    http::request::Parts,
};
use serde::Deserialize;
use utoipa_axum::routes;

pub(super) use self::{
    limits::usage,
    metrics::render,
    transfers::{TAR, UPLOAD_BUFFERS, streamed},
};
use super::{
    Host,
    caller::Caller,
    error::ApiError,
    route::{Routes, Terms},
};
use crate::tenant::TenantId;

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let (read, write) = (Terms::lane(Lane::Read), Terms::lane(Lane::Write));
    let upload = Terms {
        streamed_upload: true,
        ..write
    };
    let operator_write = Terms {
        operator_only: true,
        ..write
    };
    routes
        .add(read, routes!(snapshots::list))
        .add(upload.operation(), routes!(transfers::import))
        .add(read.operation(), routes!(transfers::export))
        .add(read, routes!(snapshots::verify))
        .add(operator_write, routes!(snapshots::copy))
        .add(Terms::lane(Lane::Cheap), routes!(cache::status))
        .add(write.operation(), routes!(cache::prefetch))
        .add(write, routes!(cache::pin))
        .add(write, routes!(cache::unpin))
}

/// The tenant whose snapshots a request means. The gate has checked that the caller may act for it.
pub(super) struct Owner(pub TenantId);

impl<S: Sync> FromRequestParts<S> for Owner {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        struct ActingFor {
            tenant: Option<String>,
        }
        let Query(ActingFor { tenant }) =
            Query::try_from_uri(&parts.uri).map_err(ApiError::invalid)?;
        let caller = parts.extensions.get::<Caller>();
        let caller = caller.ok_or_else(|| ApiError::internal("the connection has no caller"))?;
        caller.tenant(tenant.as_deref()).map(Self)
    }
}
