//! Why a tenant is stopped, in its own words and as a refusal. Holds are stored on the cgroups that
//! they freeze, so their fields are a format: `docs/formats.md` gives them.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Resource;
use crate::quota::{Refusal, limits};
use awc_text::Bytes;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Hold {
    #[serde(flatten)]
    pub reason: Reason,
    /// Seconds since 1970.
    pub since: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub(crate) enum Reason {
    Upper {
        resource: Resource,
        used: u64,
        limit: u64,
        /// The config key that set the limit.
        key: String,
    },
    Volume {
        resource: Resource,
        device: u32,
        path: String,
        taken: u64,
        free: u64,
        emergency: u64,
    },
    /// A reason that only a newer daemon knows is kept as this one, which never ends by itself.
    #[serde(other)]
    Operator,
}

impl From<Reason> for Hold {
    fn from(reason: Reason) -> Self {
        let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            reason,
            since: since.as_secs(),
        }
    }
}

impl Reason {
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Upper {
                resource: Resource::Bytes,
                ..
            } => "upper_bytes",
            Self::Upper { .. } => "upper_inodes",
            Self::Volume {
                resource: Resource::Bytes,
                ..
            } => "volume_bytes",
            Self::Volume { .. } => "volume_inodes",
            Self::Operator => "operator",
        }
    }

    pub(super) fn volume(&self) -> Option<&str> {
        match self {
            Self::Volume { path, .. } => Some(path),
            _ => None,
        }
    }

    /// Whether the two differ only in their figures.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let device = |reason: &Self| match *reason {
            Self::Volume { device, .. } => Some(device),
            _ => None,
        };
        self.label() == other.label() && device(self) == device(other)
    }

    /// A dry run holds back what the daemon would do by itself, and not what the operator asks for.
    pub(super) fn is_dry(&self, dry_run: bool) -> bool {
        dry_run && *self != Self::Operator
    }

    /// Why the tenant is frozen, and how to go on. It names no other tenant.
    pub(crate) fn explain(&self, dry_run: bool) -> String {
        let why = match *self {
            Self::Upper {
                resource,
                used,
                limit,
                ref key,
            } => format!(
                "its workspaces hold {}, and its limit is {}; to go on, delete files from outside `awc run` (truncate those that it has open), remove a workspace, or have {key} raised",
                show(resource, used),
                show(resource, limit),
            ),
            Self::Volume {
                resource,
                ref path,
                taken,
                free,
                emergency,
                ..
            } => format!(
                "it has lately taken {} of {path}, which has {} left before emergency; it goes on when space returns, so delete files from outside its cgroups (truncate those that it has open)",
                show(resource, taken),
                show(resource, free.saturating_sub(emergency)),
            ),
            Self::Operator => "the operator asked for it; `awc tenant thaw` lets it go on".into(),
        };
        match dry_run {
            true => format!("not frozen, but only because of pressure.dry_run: {why}"),
            false => format!("frozen: {why}"),
        }
    }

    pub(crate) fn explain_refusal_of(&self, bytes: u64) -> String {
        let why = match self {
            Self::Upper { limit, key, .. } => format!(
                "the tenant's workspaces would pass their limit of {}; delete files, or have {key} raised",
                Bytes(*limit)
            ),
            Self::Volume { path, .. } => {
                format!("it would take {path} too near emergency; free some space there")
            }
            Self::Operator => self.explain(false),
        };
        format!("an fallocate of {} was refused: {why}", Bytes(bytes))
    }

    /// Counts a refusal. The operator's freeze is not a limit, and has none.
    pub(crate) fn refusal(&self) -> Option<Refusal> {
        Some(match *self {
            Self::Upper {
                resource,
                used,
                limit,
                ref key,
            } => {
                let of = match resource {
                    Resource::Bytes => limits::UPPER_BYTES,
                    Resource::Inodes => limits::UPPER_INODES,
                };
                of.full(limit, used).set_by(key)
            }
            Self::Volume {
                resource,
                free,
                emergency,
                ..
            } => {
                let of = match resource {
                    Resource::Bytes => limits::LEVEL_5,
                    Resource::Inodes => limits::FREE_INODES,
                };
                (of.full(emergency, free).of_reserve()).set_by(limits::VOLUME_RESERVE.key)
            }
            Self::Operator => return None,
        })
    }
}

fn show(resource: Resource, amount: u64) -> String {
    match resource {
        Resource::Bytes => Bytes(amount).to_string(),
        Resource::Inodes => format!("{amount} inodes"),
    }
}
