//! The `awcd` daemon and its client, `awc`.
//!
//! This library exists so that the two programs can share code. It has no API of its own:
//! use the commands, the HTTP API or the metrics.

// A build for fuzzing leaves the programs out, so that only what is fuzzed gets compiled.
#![cfg_attr(fuzzing, allow(dead_code, unreachable_pub, unused_imports))]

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
#[cfg(any(test, fuzzing))]
pub mod fuzz;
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

#[cfg(not(fuzzing))]
#[doc(hidden)]
pub use {cli::awc_main, daemon::awcd_main};
