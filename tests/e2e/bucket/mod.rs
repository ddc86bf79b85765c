//! Tests how the daemon treats S3 servers that are slow, are full or lack a feature, how
//! `awc doctor` reports them, and what a killed daemon leaves in a local store.

mod host;
