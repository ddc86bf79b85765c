//! Tests of the pure modules. They need no mount, disk or store.

mod delete_policy;
mod lifecycle;
