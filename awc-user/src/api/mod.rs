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
mod limits;
mod members;
mod metrics;
mod model {
    pub(super) use awc_protocol::{error::*, limits::*, status::*, usage::*};
}
mod own_metrics;
pub(crate) mod repository;
mod route;
mod routes;
mod server;
mod socket;
pub(crate) mod store_check;
#[cfg(test)]
mod tests;
mod trail;
mod views;
mod wire;
pub(crate) mod workspaces;

pub(crate) use self::{
    admission::Admission,
    host::{Coverage, Host, Journal},
    members::Members,
    metrics::install_exporter,
    server::Server,
    socket::{Socket, SocketError},
};
