//! Guarded SQLite.
