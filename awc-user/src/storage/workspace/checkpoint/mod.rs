//! Checkpoints: saving an upper as a snapshot, and knowing whether it has been saved.
//! `docs/checkpoints.md` says what they promise. Nothing here writes to an upper.

mod attach;
mod capture;
mod completeness;
mod live;
mod pause;
mod publish;
mod saved;

use std::time::Duration;

pub(super) use self::saved::{SAVED, SAVING, SAVING_NEW};
use crate::storage::store::{IfTaken, Name};

/// The keys under `[checkpoint]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Checkpointing {
    pub max_concurrent: u32,
    pub freeze_timeout: Duration,
}

pub(crate) struct Order {
    pub name: Option<(Name, IfTaken)>,
    /// False saves the upper as a snapshot alone, which needs no lease.
    pub moves_head: bool,
    pub key: Option<String>,
    /// Told the size of each object that goes to the store.
    pub progress: Box<dyn Fn(u64) + Send + Sync>,
}

/// A checkpoint that has been published.
#[derive(Debug, Default)]
pub(crate) struct Receipt {
    pub workspace: String,
    /// Its id.
    pub snapshot: String,
    pub name: Option<String>,
    /// False if writers that were not frozen changed files while they were read. Null for a retry
    /// whose first attempt this host has no record of.
    pub point_in_time: Option<bool>,
    /// What this attempt added to the store.
    pub stored_bytes: u64,
    pub frozen_seconds: f64,
    /// Sockets and device nodes, which no snapshot holds.
    pub dropped: u64,
}
