//! The documents of `/v1/explain` and `/v1/usage`. Times are RFC 3339, in UTC.

use crate::{level::Level, usage::OnBehalf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What went wrong with the volumes, and who was writing.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub since: String,
    /// Oldest first.
    pub incidents: Vec<Incident>,
    /// What the daemon did outside any of them.
    pub actions: Vec<Action>,
    /// Older incidents and actions that did not fit.
    pub left_out: u64,
    /// Over the whole period.
    pub usage: Period,
}

/// Each tenant's use of all watched volumes over a period that ends now, largest writer first.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = UsagePeriod)]
pub struct Period {
    /// Roll-ups are not split, so this can be a little earlier than was asked for.
    pub since: String,
    pub until: String,
    pub tenants: Vec<Used>,
}

/// As in `/v1/tenants`. A counter is null if its probe is not attached and nothing was counted.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = TenantPeriod)]
pub struct Used {
    pub name: String,
    pub dirtied_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    pub stall_seconds: Option<f64>,
    #[serde(flatten)]
    pub on_behalf: OnBehalf,
}

/// The time from when a volume left `NORMAL` until it was back. Times are RFC 3339, in UTC.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Incident {
    pub volume: String,
    pub began: String,
    /// Null while it lasts. If the daemon did not see it end, this is when it last saw it.
    pub ended: Option<String>,
    pub worst: Level,
    pub total_bytes: u64,
    /// From a few minutes before it began. It includes the least.
    pub free: Vec<Point>,
    pub levels: Vec<Step>,
    /// Largest first, counted from the same few minutes before.
    pub writers: Vec<Writer>,
    /// From the daemon's cache.
    pub evicted_bytes: u64,
    pub actions: Vec<Action>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = FreeSpace)]
pub struct Point {
    pub at: String,
    pub free_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = IncidentLevel)]
pub struct Step {
    pub at: String,
    pub level: Level,
    /// Null on the return to `NORMAL`.
    pub cause: Option<String>,
    pub free_bytes: u64,
    /// This is how the daemon found the volume when it began to watch it.
    pub at_start: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = IncidentWriter)]
pub struct Writer {
    pub tenant: String,
    /// Written or allocated, whether or not it was deleted again.
    pub bytes: u64,
    pub files: Vec<File>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = IncidentFile)]
pub struct File {
    pub path: Option<String>,
    pub inode: u64,
    /// The most that it was written in one minute.
    pub bytes: u64,
    pub pid: u32,
    pub deleted: bool,
}

/// Something that the daemon did to a tenant.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Action {
    pub at: String,
    pub tenant: String,
    pub action: String,
    pub message: String,
    pub dry_run: bool,
}
