//! Import and export: the two routes whose bodies are tars.

use std::{io, sync::Arc};

use axum::{
    Extension, Json,
    body::{Body, Bytes},
    extract::{Path, Query, State},
    http::{HeaderMap, HeaderName, HeaderValue, header},
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;
use utoipa::IntoParams;

use super::{
    Owner, model,
    snapshots::{published, target},
};
use crate::{
    api::{Host, admission::Ticket, error::ApiError, workspaces::answer},
    storage::workspace::Workspaces,
};
use awc_snapshot::Dropped;

use awc_protocol::{ERROR_TRAILER, WARNING_TRAILER};
pub(in crate::api) const TAR: &str = "application/x-tar";

/// The most that an upload buffers: its blocks being compressed, and its packs being sent.
pub(in crate::api) const UPLOAD_BUFFERS: u64 = 40 << 20;
/// The blocks that one pass over a snapshot keeps at hand.
pub(super) const PASS_BUFFERS: u64 = 32 << 20;

/// Reports what has moved, and charges the governor for it until the transfer's buffers are full.
fn meter(ticket: Ticket, mut room: u64) -> impl FnMut(&Bytes) {
    let progress = ticket.progress();
    move |moved| {
        progress(moved.len() as u64);
        let held = room.min(moved.len() as u64);
        room -= held;
        ticket.grow(held);
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Naming {
    /// Move the name if it is taken.
    #[serde(default)]
    replace: bool,
    /// The tar holds a workspace's changes. Apply them to this snapshot, a name or an id.
    onto: Option<String>,
}

/// Publish a plain tar as a snapshot. A refusal can come before the tar has all been sent.
#[utoipa::path(
    put,
    path = "/v1/snapshots/{snapshot}",
    params(("snapshot" = String, Path, description = "Its name."), Naming),
    request_body(content_type = "application/x-tar"),
    responses((status = OK, body = model::Published))
)]
pub(super) async fn import(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Path(name): Path<String>,
    Query(Naming { replace, onto }): Query<Naming>,
    body: Body,
) -> Result<Json<model::Published>, ApiError> {
    let target = target(tenant, &name, replace)?;
    let base = match onto {
        Some(onto) => {
            let target = target.clone();
            let pin = move |all: &Workspaces| all.pin_snapshot(&target.tenant, &onto, &target.name);
            Some(answer(&host, ticket.clone(), pin).await?.0)
        }
        None => None,
    };
    ticket.leave_slot();
    let tar = (body.into_data_stream())
        .map_err(|error| io::Error::other(error.into_inner()))
        .inspect_ok(meter(ticket, UPLOAD_BUFFERS));
    if let Some((base, pin)) = base {
        let applied = host
            .repository
            .import_changes(target.clone(), &base, pin, tar);
        return Ok(Json(published(&target, &applied.await?)));
    }
    let imported = host.repository.import(target.clone(), tar).await?;
    let dropped = imported
        .dropped
        .into_iter()
        .map(|(kind, tally)| model::Dropped {
            kind: match kind {
                Dropped::Device => "device",
                Dropped::Socket => "socket",
                Dropped::TrustedXattr => "trusted_xattr",
                Dropped::TextAcl => "text_acl",
            }
            .into(),
            count: tally.count,
            paths: tally.paths,
        });
    Ok(Json(model::Published {
        dropped: dropped.collect(),
        ..published(&target, &imported.snapshot)
    }))
}

/// A snapshot as a pax tar. A failure after the first byte breaks off the answer; with
/// `TE: trailers` it is the trailer `Awc-Error` instead.
#[utoipa::path(
    get,
    path = "/v1/snapshots/{snapshot}/tar",
    params(("snapshot" = String, Path, description = "A name or an id.")),
    responses((status = OK, content_type = "application/x-tar"))
)]
pub(super) async fn export(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Path(snapshot): Path<String>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    ticket.leave_slot();
    let (out, pieces) = mpsc::channel(4);
    let work = host.repository.export(&tenant, &snapshot, out).await?;
    streamed(work.map_ok(|_| None), pieces, TAR, ticket, &headers).await
}

/// Answers with what `work` sends to `pieces`. It may end in a warning.
pub(in crate::api) async fn streamed(
    work: impl Future<Output = Result<Option<&'static str>, crate::storage::repository::Error>>
    + Send
    + 'static,
    mut pieces: mpsc::Receiver<Bytes>,
    content_type: &'static str,
    ticket: Ticket,
    headers: &HeaderMap,
) -> Result<Response, ApiError> {
    // It ends at its next write once `pieces` has gone.
    let work = tokio::spawn(work);
    let outcome = async { Ok::<_, ApiError>(work.await.map_err(ApiError::internal)??) };
    let Some(first) = pieces.recv().await else {
        return Err(outcome
            .await
            .err()
            .unwrap_or_else(|| ApiError::internal("the tar is empty")));
    };
    let tar = stream::iter([first])
        .chain(stream::poll_fn(move |context| pieces.poll_recv(context)))
        .inspect(meter(ticket.clone(), PASS_BUFFERS))
        .map(|piece| Ok(Frame::data(piece)));
    let takes_trailers = headers.get(header::TE).is_some_and(|te| te == "trailers");
    let outcome = outcome.inspect(move |outcome| match (ticket.tracked(), outcome) {
        (Some(operation), Ok(warning)) => operation.succeed(&json!({"warning": warning})),
        (Some(operation), Err(error)) => operation.fail(&json!({"error": error.problem()})),
        (None, _) => {}
    });
    let failure = stream::once(outcome).filter_map(move |outcome| async move {
        let (name, text) = match outcome {
            Ok(warning) => (
                WARNING_TRAILER,
                warning.filter(|_| takes_trailers)?.to_owned(),
            ),
            Err(failure) => (ERROR_TRAILER, failure.to_json()),
        };
        Some(match HeaderValue::from_bytes(text.as_bytes()) {
            Ok(value) if takes_trailers => {
                let name = HeaderName::from_static(name);
                Ok(Frame::trailers(HeaderMap::from_iter([(name, value)])))
            }
            _ => Err(io::Error::other(text)),
        })
    });
    let head = [
        (header::CONTENT_TYPE, content_type),
        (header::TRAILER, "awc-error, awc-warning"),
    ];
    Ok((head, Body::new(StreamBody::new(tar.chain(failure)))).into_response())
}
