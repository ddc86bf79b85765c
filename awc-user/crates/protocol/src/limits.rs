//! The document of `/v1/limits`.

use awc_text::{Bytes, Seconds};
use serde::{Deserialize, Serialize};
use serde_json::Number;
use utoipa::ToSchema;

/// Every limit in force.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Limits {
    pub limits: Vec<Limit>,
}

/// One limit, or its value for one volume or tenant.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Limit {
    /// The config key.
    pub key: String,
    /// The volume or tenant that this value is for, where it is not for all.
    pub applies_to: Option<String>,
    /// Null if it is unset.
    #[schema(value_type = Option<f64>)]
    pub value: Option<Number>,
    pub unit: Unit,
    /// `config`, `default`, an environment variable, or `RLIMIT_NOFILE`.
    pub source: String,
    /// What is measured against it now. For a limit on each tenant, that is the caller's use,
    /// and for the operator the greatest. Null where nothing is measured.
    pub used: Option<u64>,
    /// False only where this host cannot enforce it.
    pub enforced: bool,
    /// What it bounds.
    pub of: String,
    /// What happens at it, or why this host cannot enforce it.
    pub how: String,
}

/// What a limit's value counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Bytes,
    Seconds,
    Milliseconds,
    PerSecond,
    BasisPoints,
    #[serde(other)]
    Count,
}

impl Unit {
    pub fn show(self, number: &Number) -> String {
        match (self, number.as_u64(), number.as_f64()) {
            (Self::Bytes, Some(bytes), _) => Bytes(bytes).to_string(),
            (Self::Seconds, _, Some(seconds)) => Seconds(seconds).to_string(),
            (Self::Milliseconds, ..) => format!("{number} ms"),
            (Self::PerSecond, ..) => format!("{number}/s"),
            (Self::BasisPoints, ..) => format!("{number} bp"),
            _ => number.to_string(),
        }
    }
}
