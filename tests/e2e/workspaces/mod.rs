//! Tests workspaces through a real daemon, with two unprivileged tenants.

pub(crate) mod checkpoints;
mod host;
mod life;
pub(crate) mod rig;
