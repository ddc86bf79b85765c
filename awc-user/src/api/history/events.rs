//! Reading, following and adding events. A follower pulls: nothing is queued for it, and it holds
//! one page however far behind it is.

use std::{sync::Arc, time::Duration};

use axum::{
    BoxError, Extension, Json,
    body::Body,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use super::{Start, consult, model, payload_of, ready, selection, stopping};
use crate::{
    api::{Host, admission::Ticket, caller::Scope, error::ApiError, repository::Owner},
    history::{Bell, Kind, Record, Selection, clip, rfc3339},
    quota::{Held, limits},
    tenant::TenantId,
};

/// A follower that has caught up rests this long, so that a busy stream reaches it in batches.
const REST: Duration = Duration::from_millis(50);
/// How long notes wait for the queue to make room.
const ROOM_WAIT: Duration = Duration::from_secs(10);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filter {
    /// Kinds of event, with commas between them.
    kind: Option<String>,
}

impl Filter {
    fn within(&self, scope: &Scope) -> Result<Selection, ApiError> {
        let kinds = match &self.kind {
            Some(typed) => typed.split(',').map(Kind::of_event).collect(),
            None => Ok(Kind::EVENTS.to_vec()),
        };
        Ok(selection(scope, &kinds.map_err(ApiError::invalid)?))
    }
}

/// A page of events.
#[utoipa::path(get, path = "/v1/events", params(Start, Filter), responses((status = OK, body = model::Events)))]
pub(super) async fn events(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Query(start): Query<Start>,
    Query(filter): Query<Filter>,
) -> Result<Json<model::Events>, ApiError> {
    Ok(Json(
        page(&host, &ticket, filter.within(&scope)?, start).await?,
    ))
}

async fn page(
    host: &Arc<Host>,
    ticket: &Ticket,
    wanted: Selection,
    start: Start,
) -> Result<model::Events, ApiError> {
    let read = consult(host, ticket, move |_, all| {
        all.page(&wanted, start.cursor())
    });
    let page = read.await?;
    let describe = |record: Record| model::Event {
        payload: payload_of(&record),
        cursor: record.seq,
        at: rfc3339(record.at),
        data: serde_json::from_str(&record.data).unwrap_or_default(),
        tenant: record.tenant,
        kind: record.kind.into(),
        action: record.action,
        message: record.message,
        operation: record.operation,
    };
    Ok(model::Events {
        place: start.place(&page),
        events: page.records.into_iter().map(describe).collect(),
    })
}

/// Pages of events as JSON Lines, without end. The first comes at once, and the last line of a
/// stream that the daemon ends is a failure.
#[utoipa::path(
    get,
    path = "/v1/events/follow",
    params(Start, Filter),
    responses((status = OK, content_type = "application/jsonl", body = model::Events))
)]
pub(super) async fn follow(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Query(start): Query<Start>,
    Query(filter): Query<Filter>,
) -> Result<Response, ApiError> {
    let wanted = filter.within(&scope)?;
    let follower = Follower {
        _waiting: ticket.step_aside(&tenant)?,
        bell: host.history.recorder.bell(wanted.tenants.as_deref()),
        is_caught_up: false,
        tells_of_misses: start.after.is_some(),
        start,
        wanted,
        ticket,
        host,
    };
    let lines = stream::unfold(Some(follower), async |follower| {
        let mut follower = follower?;
        Some(match follower.next().await {
            Ok(page) => (Ok(json!(page).to_string()), Some(follower)),
            Err(error) => (Ok::<_, BoxError>(error.to_json()), None),
        })
    });
    let body = Body::from_stream(lines.map_ok(|line| line + "\n"));
    Ok(([(CONTENT_TYPE, "application/jsonl")], body).into_response())
}

struct Follower {
    host: Arc<Host>,
    ticket: Ticket,
    _waiting: Held<TenantId>,
    bell: Bell,
    wanted: Selection,
    start: Start,
    is_caught_up: bool,
    /// Once for each time that it falls behind, and not for what was gone before it came.
    tells_of_misses: bool,
}

impl Follower {
    async fn next(&mut self) -> Result<model::Events, ApiError> {
        loop {
            let was_caught_up = self.is_caught_up;
            let news = async {
                if was_caught_up {
                    tokio::time::sleep(REST).await;
                    self.bell.rung().await;
                }
            };
            tokio::select! {
                biased;
                () = async { *self.host.history.stopping.wait().await } => return Err(stopping()),
                () = news => {}
            }
            let mut page = page(&self.host, &self.ticket, self.wanted.clone(), self.start).await?;
            let place = &mut page.place;
            place.missed &= self.tells_of_misses;
            (self.start.after, self.is_caught_up) = (Some(place.next), !place.more);
            self.tells_of_misses = !place.more || (self.tells_of_misses && !place.missed);
            if !was_caught_up || place.missed || !page.events.is_empty() {
                return Ok(page);
            }
        }
    }
}

/// Add notes to a tenant's events. A refusal says how many were `accepted`.
#[utoipa::path(post, path = "/v1/notes", request_body = model::Notes, responses((status = OK, body = model::Noted)))]
pub(super) async fn note(
    State(host): State<Arc<Host>>,
    Owner(tenant): Owner,
    Json(model::Notes { notes }): Json<model::Notes>,
) -> Result<Json<model::Noted>, ApiError> {
    if (notes.iter()).any(|note| clip(&note.message) != note.message) {
        let advice = "a note's message can have 1024 bytes; put the rest in its payload";
        return Err(ApiError::invalid(advice));
    }
    ready(&host).await?;
    let (recorder, mut cursor) = (&host.history.recorder, None);
    for (accepted, note) in notes.iter().enumerate() {
        let record = Record::new(tenant.as_str(), Kind::Note, "note", &note.message);
        let mut offered = recorder.offer(record.payload(&note.payload));
        while let Err(record) = offered {
            let is_settled = recorder.settle(ROOM_WAIT).await;
            if !is_settled || host.history.stores().history.problem.is_some() {
                let room = host.config.history.max_queued_bytes;
                let refusal =
                    limits::QUEUED_BYTES.full(room, host.history.backlog().fullest_lane_bytes);
                let refusal =
                    refusal.note("one tenant has half of it, and the disk is full or slow");
                return Err(refusal.detail("accepted", accepted).into());
            }
            offered = recorder.offer(*record);
        }
        cursor = offered.ok();
    }
    Ok(Json(model::Noted { cursor }))
}

/// A spilled payload. The two parts of the path are its id.
#[utoipa::path(
    get,
    path = "/v1/payloads/{tenant}/{name}",
    params(("tenant" = String, Path), ("name" = String, Path)),
    responses((status = OK, body = Object))
)]
pub(super) async fn payload(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Path((tenant, name)): Path<(String, String)>,
) -> Result<Response, ApiError> {
    let gone = || ApiError::not_found("there is no such payload; it may be past spill.expiry");
    let tenant = tenant.parse().ok().filter(|tenant| scope.owns(tenant));
    let tenant = tenant.ok_or_else(gone)?;
    let found = ticket.blocking(move || host.history.payload(&tenant, &name));
    let bytes = found.await?.map_err(ApiError::internal)?.ok_or_else(gone)?;
    Ok(([(CONTENT_TYPE, "application/json")], bytes).into_response())
}
