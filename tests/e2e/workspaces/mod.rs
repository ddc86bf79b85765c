//! Workspaces through the daemon, with two unprivileged tenants.

mod checkpoints;
mod host;
mod life;
mod rig;
