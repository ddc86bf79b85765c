//! Tests of workspaces that run on the host.

mod at;
mod deleting;
mod limits;
mod recovery;
mod run;
mod trust;
