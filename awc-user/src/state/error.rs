//! The guard's errors in the daemon's terms. Only its own refusals are limits: SQLite running out
//! of room is a failure.

use awc_sqlite_guard::{Error as GuardError, Phase, Policy, Source};

use super::Health;
use crate::quota::{Refusal, limits};

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the state database is unavailable: {problem}; `awc status` shows when it is back")]
    Unavailable {
        /// The guard's code for it.
        cause: Option<&'static str>,
        problem: String,
    },
}

impl Error {
    /// Counts a refusal, so it is for an error that is final.
    pub(crate) fn from_guard(error: &GuardError, policy: Option<&Policy>) -> Self {
        let set_by = |refusal: Refusal, source| match source {
            Source::Environment(variable) => refusal.set_by(variable),
            _ => refusal,
        };
        let refusal = match (error, policy) {
            (
                &GuardError::CapacityRefused {
                    available_bytes,
                    reserve_bytes,
                    headroom_bytes,
                    ..
                },
                Some(policy),
            ) => {
                let mut refusal = (limits::STATE_RESERVE.full(reserve_bytes, available_bytes))
                    .of_reserve()
                    .detail("headroom_bytes", headroom_bytes);
                if headroom_bytes > 0 {
                    refusal = refusal.note(format!("this needs {headroom_bytes} bytes above it"));
                }
                set_by(refusal, policy.reserve_bytes().source)
            }
            (
                &GuardError::WalLimit {
                    wal_bytes,
                    limit_bytes,
                    ..
                },
                _,
            ) => limits::WAL_MAX.full(limit_bytes, wal_bytes),
            (_, Some(policy)) if error.phase() == Some(Phase::LockContended) => {
                let deadline = policy.deadline_ms();
                let refusal = limits::STATE_DEADLINE.full(deadline.value, deadline.value);
                set_by(refusal, deadline.source)
            }
            _ => {
                return Self::Unavailable {
                    cause: Some(error.code()),
                    problem: error.to_string(),
                };
            }
        };
        refusal.detail("cause", error.code()).into()
    }

    pub(super) fn while_closed(health: &Health) -> Self {
        match &health.error {
            Some(error) => Self::from_guard(error, health.policy.as_ref()),
            None => Self::Unavailable {
                cause: None,
                problem: health.problem().unwrap_or_default(),
            },
        }
    }
}
