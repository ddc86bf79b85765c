//! Plain words for what is wrong with a volume, and for what its level means to the reader.

use awc_protocol::level::Level;

/// What is wrong, given the `kind` of a level's cause. `None` if the kind names no problem that
/// this client knows. `free` is the amount left of whatever is short, if that is known.
pub(super) fn problem(kind: &str, level: Level, free: Option<u64>) -> Option<&'static str> {
    Some(match (kind, free) {
        ("free_bytes", Some(0)) => "no space left",
        ("free_bytes", _) if level >= Level::NewMountsDisabled => "almost full",
        ("free_bytes", _) => "low on space",
        ("free_inodes", Some(0)) => "no inodes left",
        ("free_inodes", _) => "few or no inodes left",
        ("stall_some", _) => "the disk is slow",
        ("stall_full", _) => "the disk is very slow or hung",
        _ => return None,
    })
}

/// A measurement, after the plain words for it if there are any.
pub(super) fn with_problem(problem: Option<&str>, measurement: &str) -> String {
    match problem {
        Some(problem) => format!("{problem} ({measurement})"),
        None => measurement.to_owned(),
    }
}

/// The level's label and number, and how serious the level is on any volume.
pub(super) fn describe(level: Level) -> String {
    let meaning = match level {
        Level::Normal => "nothing is restricted",
        Level::CacheEviction => "an early warning",
        Level::PrefetchDisabled => "needs attention soon",
        Level::NewMountsDisabled => "needs attention now",
        Level::UpperWritesAtRisk => "writes may soon fail",
        Level::Emergency => "writes are failing, or are about to",
    };
    let (number, worst) = (level.number(), Level::Emergency.number());
    format!("{level} ({number} of {worst}): {meaning}")
}

/// What the daemon starts to do when the volume that holds its state reaches `level`.
pub(super) fn effect_on_state_volume(level: Level) -> Option<&'static str> {
    Some(match level {
        Level::Normal => return None,
        Level::CacheEviction => "awcd evicts cached data when space is short",
        Level::PrefetchDisabled => "nothing is prefetched, so first reads are slower",
        Level::NewMountsDisabled => "new writable mounts and checkpoints may be refused",
        Level::UpperWritesAtRisk => "tenants are warned that their workspaces are at risk",
        Level::Emergency => "workspaces cannot grow, and reads of uncached data fail",
    })
}
