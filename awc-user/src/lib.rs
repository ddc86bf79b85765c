//! The `awcd` daemon and its client, `awc`.
//!
//! This library exists so that the two programs can share code. It has no API of its own:
//! use the commands, the HTTP API or the metrics.

mod api;
mod buffer;
mod cache;
mod cli;
mod config;
mod containment;
mod custody;
mod daemon;
mod fault;
mod fetch;
mod history;
mod library;
mod live;
mod lower;
mod observe;
mod pressure;
mod quota;
mod snapshot;
mod state;
mod store;
mod sys;
mod tenant;
mod text;
mod workspace;

#[doc(hidden)]
pub use {cli::awc_main, daemon::awcd_main};
