//! Turns the SQLite guard's errors into the daemon's. Only the guard's own refusals count as
//! reaching a limit. If SQLite itself runs out of space, the database is unavailable.

use awc_sqlite_guard::{Error as GuardError, Phase, Policy, Source};

use super::Health;
use crate::quota::{Refusal, limits};

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the state database is unavailable: {problem}; `awc status` shows when it is back")]
    Unavailable {
        /// The guard's error code.
        cause: Option<&'static str>,
        problem: String,
    },
}

impl Error {
    /// This counts a refusal in the metrics, so call it only for an error that will not be retried.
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
                    let note = format!("this write needs {headroom_bytes} bytes above the limit");
                    refusal = refusal.note(note);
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
                let (cause, problem) = (Some(error.code()), error.to_string());
                return Self::Unavailable { cause, problem };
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
