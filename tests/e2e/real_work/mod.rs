//! Real programs, seen as an operator sees them.

mod host;
