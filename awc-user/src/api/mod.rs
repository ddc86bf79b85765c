//! The HTTP API on the Unix socket, and the metrics port.
//!
//! ```text
//! server ──peer credentials──► the operator's thread, or the tenants' runtime ──► connection
//! route ──► gate: caller, rate, backlog, body, idempotency key, governor ──► handler
//! ```

mod admission;
mod body;
mod caller;
pub(crate) mod checkpoints;
mod connection;
pub(crate) mod containment;
mod error;
mod exposition;
mod gate;
pub(crate) mod history;
mod host;
mod idempotency;
pub(crate) mod leases;
pub(crate) mod library;
mod limits;
mod members;
mod metrics;
pub(crate) mod model;
mod own_metrics;
mod route;
mod routes;
mod server;
mod socket;
pub(crate) mod stand_in;
pub(crate) mod store_check;
#[cfg(test)]
mod tests;
mod trail;
mod views;
pub(crate) mod workspaces;

pub(crate) use self::{
    admission::Admission,
    host::{Coverage, Host, Journal},
    idempotency::IDEMPOTENCY_KEY,
    members::Members,
    metrics::install_exporter,
    server::Server,
    socket::{Socket, SocketError},
};
