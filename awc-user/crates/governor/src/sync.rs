//! The primitives that admission is built on. Unit tests swap in loom's, so the model checker runs
//! the code that ships; the tests under `tests/` get the real ones.

#[cfg(test)]
pub(crate) use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU16, AtomicU64},
};
#[cfg(not(test))]
pub(crate) use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicU16, AtomicU64},
};

/// One cell for every tenant key. Loom rebuilds the table for each schedule, so tests get two
/// cells.
pub(crate) const TENANT_CELLS: usize = if cfg!(test) { 2 } else { 1 << u16::BITS };
