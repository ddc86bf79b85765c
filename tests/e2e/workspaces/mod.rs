//! Workspaces through the daemon, with two unprivileged tenants.

mod host;
mod life;
mod rig;
