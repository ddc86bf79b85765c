//! What a workspace looks like from outside. Listing waits for no operation.

use std::path::PathBuf;

use super::{Error, Standing, Workspace, Workspaces};
use crate::tenant::TenantId;
use awc_snapshot::Effort;
use awc_sys::mounts::MountTable;

/// Whether a workspace can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Mounted,
    Unmounted,
    /// It was mounted when the daemon last ran, and is not back yet.
    Recovering,
    /// It has left the daemon's mount table, and may be in use elsewhere.
    Detached,
    Deleting,
    /// Its record cannot be read. Its files are kept.
    Damaged,
}

/// A workspace on this host.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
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

impl Workspaces {
    pub(crate) fn list(&self, is_shown: impl Fn(&TenantId) -> bool) -> Result<Vec<Summary>, Error> {
        let (all, table) = (self.all(), MountTable::read()?);
        let shown = all.iter().filter(|workspace| is_shown(&workspace.tenant));
        Ok(shown.map(|shown| self.summarise(shown, &table)).collect())
    }

    pub(super) fn summarise(&self, workspace: &Workspace, table: &MountTable) -> Summary {
        let record = workspace.record.as_ref().ok();
        let source = record.map(|record| record.id.source());
        let mount = (source.as_ref()).and_then(|source| table.overlays(source).next());
        let cgroups = self.cgroups.lock().clone().zip(record);
        let cgroups = cgroups.map_or_else(Vec::new, |(cgroups, record)| cgroups.of(record.id));
        let is_condemned = workspace.home.is_condemned();
        let changed = workspace.has_changes(Effort::Glance).unwrap_or(true);
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();

        let state = workspace.state.lock();
        let condition = match () {
            () if is_condemned => Condition::Deleting,
            () if record.is_none() => Condition::Damaged,
            () if state.awaits_recovery() => Condition::Recovering,
            () if state.lower.is_none() && state.problem.is_none() => Condition::Unmounted,
            () if mount.is_some() => Condition::Mounted,
            () => Condition::Detached,
        };
        let mount = mount.filter(|_| condition == Condition::Mounted);
        let damage = (workspace.record.as_ref().err()).filter(|_| !is_condemned);
        let (lease, warning) = workspace.tenure.standing();
        Summary {
            lease,
            warning,
            tenant: workspace.tenant.to_string(),
            name: workspace.name.to_string(),
            id: record.map(|record| record.id.to_string()),
            state: condition,
            path: mount.map(|mount| text(&mount.point)),
            read_only: state.intent.as_ref().is_some_and(|intent| intent.read_only),
            snapshot: record.map(|record| record.snapshot().to_string()),
            uid: record.map(|record| record.uid),
            created_at: record.map(|record| record.created_at),
            changed,
            cgroups: cgroups.iter().map(text).collect(),
            problem: damage.or(state.problem.as_ref()).cloned(),
        }
    }
}
