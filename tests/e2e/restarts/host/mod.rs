//! Tests of restarts that run on the host.

mod holder;
mod systemd;
mod twenty;
