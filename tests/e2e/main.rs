//! The privileged tests, in one binary so that linking and the guest stay cheap. Tests in a module
//! named `guest` run only under `cargo xtask vm-test`, and those in one named `host` never do.
#![allow(clippy::unwrap_used, reason = "helpers fail their test by panicking")]

mod access;
mod admission;
mod attribution;
mod bucket;
mod churn;
mod command_line;
mod compatibility;
mod containment;
mod demo;
mod discovery;
mod durability;
mod filesystem;
mod fixtures;
mod history;
mod ladder;
mod leases;
mod library;
mod lifecycle;
mod manual;
mod monitoring;
mod names;
mod package;
mod real_work;
mod restarts;
mod soak;
mod stall;
mod state;
mod support;
mod workspaces;
