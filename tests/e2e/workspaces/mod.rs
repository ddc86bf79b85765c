//! Workspaces through the daemon, with two unprivileged tenants.

mod checkpoints;
mod host;
mod life;
pub(crate) mod rig;
