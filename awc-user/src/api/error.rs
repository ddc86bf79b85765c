//! The API's errors, turned into a status and a JSON document in one place.

use std::fmt::Display;

use axum::{
    Json,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    class: &'static str,
    message: String,
}

impl ApiError {
    fn other(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self {
            status,
            code,
            class: "other",
            message: message.to_string(),
        }
    }

    pub(super) fn permission_denied(message: impl Display) -> Self {
        Self::other(StatusCode::FORBIDDEN, "PERMISSION_DENIED", message)
    }

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::other(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub(super) fn internal(error: impl Display) -> Self {
        Self::other(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL", error)
    }

    pub(super) fn invalid(message: impl Display) -> Self {
        Self {
            class: "structural",
            ..Self::other(
                StatusCode::UNPROCESSABLE_ENTITY,
                "INVALID_ARGUMENT",
                message,
            )
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let error = json!({"code": self.code, "class": self.class, "message": self.message});
        (self.status, Json(json!({ "error": error }))).into_response()
    }
}
