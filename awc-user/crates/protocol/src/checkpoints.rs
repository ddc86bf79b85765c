//! The documents about checkpoints, diffs and a snapshot's ancestors.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = Save)]
pub struct CheckpointOptions {
    /// A name for the snapshot.
    pub name: Option<String>,
    /// If the name is taken, move it to the new snapshot.
    pub replace: bool,
    /// Leave the workspace's head unchanged. This needs a name, and works without the lease.
    pub keep_head: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    /// The cgroup's path beneath the cgroup v2 mount, as `/proc/PID/cgroup` shows it.
    pub cgroup: String,
    /// Undo the attachment.
    #[serde(default)]
    pub detach: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Attached {
    /// The directories of all cgroups that are now attached to the workspace.
    pub cgroups: Vec<String>,
}

/// A checkpoint that has been published.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Checkpoint)]
pub struct Receipt {
    pub workspace: String,
    /// The new snapshot's id.
    pub snapshot: String,
    pub name: Option<String>,
    /// False if writers that were not frozen changed files while they were read. Null for a retry
    /// whose first attempt this host has no record of.
    pub point_in_time: Option<bool>,
    /// What this attempt added to the store.
    pub stored_bytes: u64,
    pub frozen_seconds: f64,
    /// The number of sockets and device nodes left out, since no snapshot can hold them.
    pub dropped: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Changes {
    /// In tree order.
    pub changes: Vec<Difference>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Lineage {
    /// Newest first. The list ends early at an ancestor that the store no longer has.
    pub snapshots: Vec<Ancestor>,
    /// The id to pass as `of` to get the next page. Null on the last page.
    pub next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Ancestor {
    pub snapshot: String,
    pub parent: Option<String>,
    /// Seconds since 1970.
    pub created_at: u64,
    pub objects: u64,
    pub bytes: u64,
}

/// One path that differs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    /// The path from the tree's root, which is `.`. Bytes that are not UTF-8 show as U+FFFD.
    pub path: String,
    pub change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Added,
    Removed,
    /// The file's type, its content or a symlink's target changed.
    Modified,
    /// Only the mode, owner, xattrs or, except for a directory, mtime changed.
    Metadata,
}
