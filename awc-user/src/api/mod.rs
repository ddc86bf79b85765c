//! The HTTP API on the Unix socket.

pub(crate) mod model;
