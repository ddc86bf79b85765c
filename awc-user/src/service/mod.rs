//! The service layer: one typed call for each operation of the daemon. It knows nothing of HTTP.
//!
//! A front end gets a [`Call`] from [`Admission::begin`], and passes it to one function of the
//! modules below, such as [`workspaces::mount`]. That function authorises, admits, deduplicates and
//! audits the call through the [`pipeline`], under its own [`rules`].

pub(crate) mod cache;
mod caller;
pub(crate) mod checkpoints;
pub(crate) mod containment;
pub(crate) mod download;
mod error;
pub(crate) mod history;
mod host;
pub(crate) mod leases;
pub(crate) mod limits;
mod members;
pub(crate) mod offboarding;
mod pipeline;
pub(crate) mod readings;
pub(crate) mod rules;
pub(crate) mod snapshots;
pub(crate) mod status;
mod storage_errors;
pub(crate) mod store;
pub(crate) mod transfers;
pub(crate) mod trees;
pub(crate) mod usage;
mod wire;
pub(crate) mod workspaces;

pub(crate) use self::{
    caller::{Caller, KnownUser, Scope},
    error::{Code, Error, Result},
    host::{Coverage, Host, RecentTransitions},
    members::Members,
    pipeline::{Admission, Call, Changed, IdempotencyKey, Outcome, audit_refused_connection},
};
