//! The API's errors, turned into a status and a JSON document in one place.

use std::fmt::Display;

use axum::{
    Extension, Json,
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};

use super::model::{Failure, Problem};
use crate::{
    quota::{Class, Refusal},
    state,
};

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    failure: Box<Failure>,
}

impl ApiError {
    fn new(
        status: StatusCode,
        code: &'static str,
        class: &'static str,
        message: impl Display,
    ) -> Self {
        let error = Problem {
            code,
            class,
            message: message.to_string(),
            ..Problem::default()
        };
        let failure = Box::new(Failure { error });
        Self { status, failure }
    }

    fn other(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self::new(status, code, "other", message)
    }

    pub(super) fn permission_denied(message: impl Display) -> Self {
        Self::other(StatusCode::FORBIDDEN, "PERMISSION_DENIED", message)
    }

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::other(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub(super) fn conflict(message: impl Display) -> Self {
        Self::other(StatusCode::CONFLICT, "CONFLICT", message)
    }

    pub(super) fn unavailable(message: impl Display) -> Self {
        Self::other(StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE", message)
    }

    pub(super) fn data_loss(error: impl Display) -> Self {
        Self::other(StatusCode::INTERNAL_SERVER_ERROR, "DATA_LOSS", error)
    }

    pub(super) fn internal(error: impl Display) -> Self {
        Self::other(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL", error)
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        let status = StatusCode::UNPROCESSABLE_ENTITY;
        Self::new(status, "INVALID_ARGUMENT", "structural", message)
    }

    pub(super) fn status(&self) -> StatusCode {
        self.status
    }

    pub(super) fn problem(&self) -> &Problem {
        &self.failure.error
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::json!(self.failure).to_string()
    }

    pub(super) fn saying(mut self, message: String) -> Self {
        self.failure.error.message = message;
        self
    }

    /// Adds a way out to the message.
    pub(super) fn adding(mut self, advice: &str) -> Self {
        self.failure.error.message += &format!("; {advice}");
        self
    }

    /// The whole answer, for a connection on which no request ever arrived.
    pub(super) fn to_http(&self) -> String {
        let body = self.to_json();
        format!(
            "HTTP/1.1 {}\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            self.status,
            body.len()
        )
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let facts = refusal.facts();
        let mut error = match facts.class {
            Class::Structural => Self::invalid(&refusal),
            Class::TooSlow => {
                Self::other(StatusCode::REQUEST_TIMEOUT, "DEADLINE_EXCEEDED", &refusal)
            }
            Class::Capacity { retry_after } => {
                let status = StatusCode::TOO_MANY_REQUESTS;
                let mut error = Self::new(status, "RESOURCE_EXHAUSTED", "capacity", &refusal);
                let seconds = retry_after.as_secs() + u64::from(retry_after.subsec_nanos() > 0);
                error.failure.error.retry_after_seconds = Some(seconds);
                error
            }
        };
        error.failure.error = Problem {
            limit: Some(facts.limit.key),
            value: Some(facts.value.clone()),
            observed: Some(facts.observed.clone()),
            key: Some(facts.key.clone()),
            details: facts.details.clone(),
            ..error.failure.error
        };
        error
    }
}

impl From<state::Error> for ApiError {
    fn from(error: state::Error) -> Self {
        match error {
            state::Error::Refused(refusal) => refusal.into(),
            state::Error::Unavailable { cause, .. } => {
                let mut error = Self::unavailable(error);
                let cause = cause.map(|cause| ("cause".into(), cause.into()));
                error.failure.error.details.extend(cause);
                error
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let retry_after = self.failure.error.retry_after_seconds;
        let retry_after = retry_after.map(|wait| [(header::RETRY_AFTER, HeaderValue::from(wait))]);
        let document = Json(self.failure.clone());
        // The extension is for the audit trail.
        (self.status, retry_after, Extension(self), document).into_response()
    }
}

/// Axum's extractors reject in plain text. This gives whatever they say the shape of the rest.
pub(super) async fn as_json(response: Response) -> Response {
    let status = response.status();
    let kind = response.headers().get(header::CONTENT_TYPE);
    if status.as_u16() < 400 || kind.is_some_and(|kind| kind == "application/json") {
        return response;
    }
    let text = axum::body::to_bytes(response.into_body(), usize::MAX).await;
    let text = String::from_utf8_lossy(text.as_deref().unwrap_or_default());
    match status.is_client_error() {
        true => ApiError::invalid(format!("{text}; /v1/openapi.json describes the request")),
        false => ApiError::internal(text),
    }
    .into_response()
}

pub(super) async fn no_route(uri: Uri) -> ApiError {
    ApiError::not_found(format!(
        "no route {}; check that awc and awcd are the same version",
        uri.path()
    ))
}

pub(super) async fn no_method(method: Method, uri: Uri) -> ApiError {
    let path = uri.path();
    let message = format!("{path} does not take {method}; use a method in the Allow header");
    ApiError::other(
        StatusCode::METHOD_NOT_ALLOWED,
        "METHOD_NOT_ALLOWED",
        message,
    )
}
