//! The documents about the workspaces on one host.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Workspaces)]
pub struct Listing {
    pub workspaces: Vec<Summary>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Mount {
    /// A name or an id. Without one, the workspace must exist and is resumed.
    pub snapshot: Option<String>,
    pub at: Option<Offer>,
    pub read_only: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Remove {
    /// Delete it even if it has changes that are in no snapshot.
    pub discard: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = RemovedWorkspace)]
pub struct Removed {
    pub name: String,
    /// Whether changes were deleted with it.
    pub discarded: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Entered {
    pub path: String,
    /// The `st_dev` of that directory. A caller in another mount namespace may find another there.
    pub device: u64,
    /// About the workspace's lease.
    pub warning: Option<String>,
}

/// A workspace on this host.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Workspace)]
pub struct Summary {
    pub tenant: String,
    pub name: String,
    /// Stands for it in the mount table and in the names of its cgroups.
    pub id: Option<String>,
    pub state: Condition,
    /// While it is mounted.
    pub path: Option<String>,
    pub read_only: bool,
    /// The id of the snapshot that it started from.
    pub snapshot: Option<String>,
    /// The user that it belongs to.
    pub uid: Option<u32>,
    /// Seconds since 1970.
    pub created_at: Option<u64>,
    /// Whether it may hold changes that are in no snapshot.
    pub changed: bool,
    /// The cgroups in which its commands are running, as directories.
    pub cgroups: Vec<String>,
    /// Why it is not mounted as was asked.
    pub problem: Option<String>,
    /// While it is mounted for writing.
    pub lease: Option<Standing>,
    /// Why its lease is doubtful or lost.
    pub warning: Option<String>,
}

/// Whether a workspace can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = WorkspaceState)]
pub enum Condition {
    Mounted,
    Unmounted,
    /// It was mounted when the daemon last ran, and is not back yet.
    Recovering,
    /// It has left the daemon's mount table, and may be in use elsewhere.
    Detached,
    Deleting,
    /// Its record cannot be read. Its files are kept.
    #[serde(other)]
    Damaged,
}

/// What this host knows of a writable mount's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = LeaseStanding)]
pub enum Standing {
    Held,
    /// It has been revoked or taken over.
    Lost,
    /// It could not be renewed for `lease.disconnected_grace_seconds`.
    #[serde(other)]
    Doubtful,
}

/// A directory that the process which made the connection holds open.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = OpenDirectory)]
pub struct Offer {
    pub descriptor: i32,
    /// What the caller means that descriptor to be.
    pub inode: u64,
}
