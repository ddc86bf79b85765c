//! How the database was when the keeper last looked.

use std::time::Duration;

use awc_sqlite_guard::{Database, GuardDiagnostics, Policy, Source};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Condition {
    #[default]
    Opening,
    Ready,
    /// It can be read, but not written.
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
    /// On the monotonic clock.
    pub read_at: Duration,
    /// For every database of the daemon. Absent until the state volume's size is known.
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

    /// Why it is not ready.
    pub(crate) fn problem(&self) -> Option<String> {
        match (self.condition, &self.error) {
            (_, Some(error)) => Some(error.to_string()),
            (Condition::Ready, None) => None,
            (Condition::Refusing, None) => Some(
                "free space is at or below its reserve; free some, or lower state.disk_reserve_bytes"
                    .into(),
            ),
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
