//! Tests the alert rules and the dashboard in `awc-user/dist`.

mod host;
mod prometheus;
