//! Tests of containment that run on the host.

mod freezes;
mod ladder;
mod limits;
mod runaways;
