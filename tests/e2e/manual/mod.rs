//! Holds the manual to the product: whatever one has, the other must have.

mod host;
pub(crate) mod pages;
