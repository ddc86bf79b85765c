//! The HTTP API on the Unix socket, and the metrics port.

mod caller;
mod error;
mod exposition;
mod host;
mod metrics;
pub(crate) mod model;
mod routes;
mod server;
mod socket;
mod views;

pub(crate) use self::{
    caller::Callers,
    host::{Coverage, Host, Journal},
    metrics::install_exporter,
    server::{serve, serve_metrics},
    socket::{Socket, SocketError},
};
