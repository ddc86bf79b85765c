//! What every request passes on its way to a handler. The steps that can wait for a client come
//! before the governor, so that only work which can go on holds a slot.

use std::sync::Arc;

use awc_governor::Lane;
use axum::{
    body::{Body, Bytes},
    extract::{Query, Request, State},
    middleware::Next,
    response::Response,
};
use serde::Deserialize;

use super::{
    Admission, body,
    caller::Caller,
    error::{self, ApiError},
    idempotency,
    route::Terms,
};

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
    State((admission, terms)): State<(Arc<Admission>, Terms)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let caller = caller_of(&request)?;
    let ticket = admission.enter(&caller)?;
    let (mut head, body) = request.into_parts();
    if terms.operator_only && !matches!(caller, Caller::Operator) {
        return Err(ApiError::permission_denied(
            "only the operator may do this; use sudo",
        ));
    }
    let Query(ActingFor { tenant }) = Query::try_from_uri(&head.uri).map_err(ApiError::invalid)?;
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
        return Ok(response.map(|body| body::holding(body, ticket)));
    }

    let tenant = caller.tenant(tenant.as_deref())?;
    let turn = match idempotency::asked_for(&head, &whole, &caller, &tenant)? {
        Some(asked) => Some(admission.keys.turn(asked, &ticket).await?),
        None => None,
    };
    head.extensions.insert(tenant);
    ticket.admit(terms.lane, memory).await?;
    // A task of its own, so that a client that leaves does not stop a change half way.
    let mutation = tokio::spawn(async move {
        let _ticket = ticket;
        let work = async { error::as_json(next.run(Request::from_parts(head, body)).await).await };
        match turn {
            Some(turn) => turn.once(work).await,
            None => Ok(work.await),
        }
    });
    mutation.await.map_err(ApiError::internal)?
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
