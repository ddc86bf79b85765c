//! The ways in which a change can succeed.

use crate::{history::Record, service::error::Result};

/// The result of an operation that changes something.
pub(crate) type Changed<T> = Result<Outcome<T>>;

pub(crate) enum Outcome<T> {
    Done(T),
    /// An earlier call with the same idempotency key succeeded. This is its result as JSON, exactly
    /// as it was stored, perhaps by an earlier release.
    Replayed(Vec<u8>),
    /// The operation goes on without its caller. This is its record in the index of operations.
    Started(Box<Record>),
}
