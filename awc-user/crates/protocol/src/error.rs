//! The API's error document.

use serde::Serialize;
use serde_json::{Map, Number, Value};
use utoipa::ToSchema;

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Failure {
    pub error: Problem,
}

/// What went wrong. `limit`, `value`, `observed` and `key` are present if a limit was reached.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub struct Problem {
    pub code: &'static str,
    /// `capacity` (try again later), `structural` (change the request) or `other`.
    pub class: &'static str,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub value: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub observed: Option<Number>,
    /// The config key or environment variable that changes the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The same value as the `Retry-After` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u64>,
    /// Further fields that only some errors have.
    #[serde(flatten)]
    #[schema(ignore)]
    pub details: Map<String, Value>,
}
