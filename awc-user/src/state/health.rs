//! The health of the state database, as of the monitor's last check.

use std::time::Duration;

use awc_sqlite_guard::{Database, GuardDiagnostics, Policy, Source};

const NO_ROOM: &str =
    "free space is at or below the reserve; free some space, or lower state.disk_reserve_bytes";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Condition {
    #[default]
    Opening,
    Ready,
    /// The database can be read, but not written.
    Refusing,
    Unavailable,
}

impl Condition {
    pub(crate) const ALL: [Self; 4] = [
        Self::Opening,
        Self::Ready,
        Self::Refusing,
        Self::Unavailable,
    ];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Opening => "opening",
            Self::Ready => "ready",
            Self::Refusing => "refusing",
            Self::Unavailable => "unavailable",
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Health {
    pub condition: Condition,
    /// The time of the check, on the monotonic clock.
    pub read_at: Duration,
    /// The guard's policy for all of the daemon's databases, once the state volume's size is known.
    pub policy: Option<Policy>,
    pub guard: Option<GuardDiagnostics>,
    pub schema_version: Option<usize>,
    pub bytes: Option<u64>,
    pub wal_bytes: Option<u64>,
    pub(super) error: Option<awc_sqlite_guard::Error>,
    pub(super) database: Option<Database>,
}

impl Health {
    pub(crate) fn available_bytes(&self) -> Option<u64> {
        Some(self.guard.as_ref()?.probe.as_ref().ok()?.available_bytes)
    }

    /// Returns why the database is not ready.
    pub(crate) fn problem(&self) -> Option<String> {
        match (self.condition, &self.error) {
            (_, Some(error)) => Some(error.to_string()),
            (Condition::Ready, None) => None,
            (Condition::Refusing, None) => Some(NO_ROOM.into()),
            (_, None) => Some("the state volume has not answered yet".into()),
        }
    }
}

/// Where one of the guard's settings came from, in the words of `awc limits`.
pub(crate) fn source(source: Source) -> String {
    match source {
        Source::Key(_) => "config",
        Source::Environment(variable) => variable,
        _ => "default",
    }
    .into()
}
