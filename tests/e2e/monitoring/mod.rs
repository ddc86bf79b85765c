//! The alert rules and the dashboard of `awc-user/dist`.

mod host;
mod prometheus;
