//! Tests of leases that run on the host.

mod local;
mod s3;
