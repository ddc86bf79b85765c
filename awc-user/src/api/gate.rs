//! What every request passes on its way to a handler. The steps that can wait for a client come
//! before the governor, so that only work which can go on holds a slot.

use std::sync::Arc;

use awc_governor::Lane;
use axum::{
    Json,
    body::{Body, Bytes},
    extract::{Query, Request, State},
    http::{StatusCode, request::Parts},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Deserialize;

use super::{
    Admission,
    admission::Ticket,
    body,
    caller::Caller,
    error::{self, ApiError},
    history::operation,
    idempotency,
    route::{Route, Terms},
    trail::Trail,
};
use crate::history::Operation;

#[derive(Deserialize)]
struct ActingFor {
    tenant: Option<String>,
}

fn caller_of(request: &Request) -> Result<Caller, ApiError> {
    let caller = request.extensions().get().cloned();
    caller.ok_or_else(|| ApiError::internal("the connection has no caller"))
}

/// Leaves the handler these extensions: `Caller`, `Scope`, `Ticket` and, for a mutation, the
/// `TenantId` that it is made for.
pub(super) async fn pass(
    State((admission, route)): State<(Arc<Admission>, Route)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let caller = caller_of(&request)?;
    let (head, body) = request.into_parts();
    let trail = Arc::new(Trail::new(&admission, &route, &caller, &head));
    let served = serve(&admission, route.terms, caller, &trail, (head, body), next);
    let response = served.await.into_response();
    trail.fail(&response, None);
    Ok(response)
}

async fn serve(
    admission: &Arc<Admission>,
    terms: Terms,
    caller: Caller,
    trail: &Arc<Trail>,
    (mut head, body): (Parts, Body),
    next: Next,
) -> Result<Response, ApiError> {
    let ticket = admission.enter(&caller)?;
    if terms.operator_only && !matches!(caller, Caller::Operator) {
        return Err(ApiError::permission_denied(
            "only the operator may do this; use sudo",
        ));
    }
    let Query(ActingFor { tenant }) = Query::try_from_uri(&head.uri).map_err(ApiError::invalid)?;
    trail.act_for(tenant.as_ref());
    head.extensions.insert(caller.scope(tenant.clone())?);
    head.extensions.insert(ticket.clone());

    let (whole, body) = if terms.streamed_upload {
        (
            Bytes::new(),
            body::streamed(body, admission.settings.read_timeout),
        )
    } else {
        let whole = body::read_whole(body, &admission.settings, &caller, &ticket).await?;
        (whole.clone(), Body::from(whole))
    };
    let memory = terms.memory + whole.len() as u64;
    if head.method.is_safe() {
        ticket.admit(terms.lane, memory).await?;
        let response = next.run(Request::from_parts(head, body)).await;
        let response = error::as_json(response).await;
        // A download is an operation from its first byte.
        let operation = response.status().is_success().then(|| trail.begin());
        (operation.into_iter().flatten()).for_each(|operation| ticket.track(operation));
        let response = (named(&ticket), response).into_response();
        return Ok(response.map(|body| body::holding(body, ticket)));
    }

    trail.note_body(&whole);
    let tenant = caller.tenant(tenant.as_deref())?;
    let turn = match idempotency::asked_for(&head, &whole, &caller, &tenant)? {
        Some(asked) => Some(admission.keys.turn(asked, &ticket).await?),
        None => None,
    };
    head.extensions.insert(tenant);
    ticket.admit(terms.lane, memory).await?;
    (trail.begin().into_iter()).for_each(|operation| ticket.track(operation));
    // An upload needs its client to the end.
    let is_left = !terms.streamed_upload && prefers_to_leave(&head);
    let started = ticket.tracked().filter(|_| is_left).map(Operation::entry);
    let (name, trail) = (named(&ticket), trail.clone());
    // A task of its own, so that a client that leaves does not stop a change half way.
    let mutation = tokio::spawn(async move {
        let work = async { error::as_json(next.run(Request::from_parts(head, body)).await).await };
        let response = match turn {
            Some(turn) => turn.once(work).await.into_response(),
            None => work.await,
        };
        trail.close(response, ticket.tracked()).await
    });
    Ok(match started {
        Some(entry) => (StatusCode::ACCEPTED, name, Json(operation(entry))).into_response(),
        None => (name, mutation.await.map_err(ApiError::internal)?).into_response(),
    })
}

fn named(ticket: &Ticket) -> Option<[(&'static str, String); 1]> {
    (ticket.tracked()).map(|operation| [("awc-operation", operation.id().into())])
}

fn prefers_to_leave(head: &Parts) -> bool {
    let headers = head.headers.get_all("prefer").iter();
    let mut wishes = headers.flat_map(|header| header.to_str().unwrap_or_default().split(','));
    wishes.any(|wish| wish.trim().eq_ignore_ascii_case("respond-async"))
}

/// A request for no route is still counted and admitted.
pub(super) async fn pass_unrouted(
    State(admission): State<Arc<Admission>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let ticket = admission.enter(&caller_of(&request)?)?;
    let terms = Terms::lane(Lane::Cheap);
    ticket.admit(terms.lane, terms.memory).await?;
    Ok(next.run(request).await)
}
