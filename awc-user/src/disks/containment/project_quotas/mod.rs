//! Project quotas on the state volume: one project for each tenant, holding all of its uppers.
//! Everything here blocks while the disk hangs, unless it says otherwise.
//!
//! Uppers from an earlier version may be in a project that several tenants share: see [`ids`].
//! Such a project is allowed the sum of their limits, and measuring enforces each tenant's own.

mod ids;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use awc_sys::project;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use self::ids::{IdRecords, ProjectIds};
use super::{PerResource, Resource, Settings, UpperDirectories};
use crate::tenant::TenantId;

pub(super) struct ProjectQuotas {
    state_dir: PathBuf,
    records: IdRecords,
    are_enforced: AtomicBool,
    /// The table is read from the disk at first use. This lock is held across I/O.
    table: Mutex<Option<ProjectTable>>,
    /// The tenants that share a project, or have two. This lock is never held across I/O.
    only_measured: Mutex<BTreeSet<TenantId>>,
}

/// What the kernel is to allow one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Quota {
    limits: PerResource<Option<u64>>,
    /// Whether the tenant is also capped at the bytes that it has now, plus `Resource::tolerance`.
    pub is_capped: bool,
}

impl Quota {
    pub(super) fn of(tenant: &TenantId, settings: &Settings, is_emergency: bool) -> Self {
        let limit = |resource| settings.limits(tenant).max(resource);
        Self {
            limits: PerResource::each(|resource| limit(resource).filter(|_| !settings.dry_run)),
            is_capped: is_emergency && !settings.dry_run,
        }
    }
}

#[derive(Default)]
struct ProjectTable(BTreeMap<TenantId, TenantProjects>);

#[derive(Default)]
struct TenantProjects {
    ids: ProjectIds,
    /// The last quota that was set.
    quota: Quota,
}

impl ProjectTable {
    fn member(&mut self, tenant: &TenantId) -> &mut TenantProjects {
        self.0.entry(tenant.clone()).or_default()
    }

    fn members_of(&self, id: u32) -> impl Iterator<Item = &TenantProjects> {
        (self.0.values()).filter(move |member| member.ids.distinct().any(|own| own == id))
    }

    fn is_shared(&self, id: u32) -> bool {
        self.members_of(id).nth(1).is_some()
    }

    /// How many of a project's inodes are records of its id, and no tenant's files.
    fn records_in(&self, id: u32) -> u64 {
        let is_recorded = |member: &&TenantProjects| member.ids.recorded == Some(id);
        self.members_of(id).filter(is_recorded).count() as u64
    }

    /// The sum of a project's members' limits, or `None` if any is unlimited or there are none.
    fn limit(&self, id: u32, resource: Resource) -> Option<u64> {
        let limits = (self.members_of(id)).map(|member| member.quota.limits[resource]);
        limits.reduce(|sum, limit| Some(sum?.saturating_add(limit?)))?
    }

    fn only_measured(&self) -> BTreeSet<TenantId> {
        let is_inexact = |ids: ProjectIds| {
            ids.distinct().count() > 1 || ids.distinct().any(|id| self.is_shared(id))
        };
        let tenants = self.0.iter().filter(|(_, member)| is_inexact(member.ids));
        tenants.map(|(tenant, _)| tenant.clone()).collect()
    }
}

impl ProjectQuotas {
    pub(super) fn new(state_dir: &Path, uppers: Arc<dyn UpperDirectories>) -> Self {
        let directory = state_dir.join("projects");
        Self {
            state_dir: state_dir.into(),
            records: IdRecords { directory, uppers },
            are_enforced: false.into(),
            table: Mutex::default(),
            only_measured: Mutex::default(),
        }
    }

    /// Returns what [`Self::detect`] last found. It does not block.
    pub(super) fn are_enforced(&self) -> bool {
        self.are_enforced.load(Relaxed)
    }

    /// Whether the kernel stops this tenant at exactly its limits. It does not block.
    pub(super) fn are_enforced_for(&self, tenant: &TenantId) -> bool {
        self.are_enforced() && !self.only_measured.lock().contains(tenant)
    }

    /// Asks the kernel whether the state volume enforces project quotas.
    pub(super) fn detect(&self) -> bool {
        let mut ancestors = self.state_dir.ancestors();
        let nearest = ancestors.find_map(|path| File::open(path).ok());
        let are_enforced = nearest.is_some_and(project::are_enforced);
        self.are_enforced.store(are_enforced, Relaxed);
        are_enforced
    }

    /// Puts a new workspace's empty layers in the tenant's project. The workspace's own records
    /// stay outside the project, so that a tenant at its limit can still checkpoint and unmount.
    pub(super) fn assign(&self, tenant: &TenantId, workspace: &Path) -> io::Result<()> {
        let mut table = self.table_for(tenant)?;
        let ids = table.member(tenant).ids;
        let id = match (ids.recorded, ids.legacy) {
            (Some(id), _) => id,
            (None, Some(id)) if !table.is_shared(id) => self.records.keep(tenant, id)?,
            (None, _) => {
                let is_taken = |id| table.members_of(id).next().is_some();
                self.records.allocate(tenant, is_taken)?
            }
        };
        table.member(tenant).ids.recorded = Some(id);
        self.update_only_measured(&table);
        let layers = self.records.uppers.open_layers(workspace)?;
        (layers.iter()).try_for_each(|layer| project::assign_tree(layer, id))
    }

    pub(super) fn set(&self, tenant: &TenantId, quota: Quota) -> io::Result<()> {
        if !self.are_enforced() {
            return Ok(());
        }
        let mut table = self.table_for(tenant)?;
        let member = table.member(tenant);
        member.quota = quota;
        (member.ids.distinct()).try_for_each(|id| self.apply(&table, id))
    }

    /// The kernel's count for the tenant. It is zero without quotas, and omits a shared project.
    pub(super) fn usage(&self, tenant: &TenantId) -> io::Result<PerResource<u64>> {
        let mut used = PerResource::default();
        if !self.are_enforced() {
            return Ok(used);
        }
        let mut table = self.table_for(tenant)?;
        let ids = table.member(tenant).ids.distinct();
        for id in ids.filter(|&id| !table.is_shared(id)) {
            let usage = project::usage(File::open(&self.state_dir)?, id)?;
            used.bytes += usage.bytes;
            used.inodes += usage.inodes.saturating_sub(table.records_in(id));
        }
        Ok(used)
    }

    /// Gives the kernel the limits of one project.
    fn apply(&self, table: &ProjectTable, id: u32) -> io::Result<()> {
        let volume = File::open(&self.state_dir)?;
        let mut bytes = table.limit(id, Resource::Bytes);
        if table.members_of(id).any(|member| member.quota.is_capped) {
            let cap = project::usage(&volume, id)?.bytes + Resource::Bytes.tolerance();
            bytes = Some(bytes.map_or(cap, |limit| limit.min(cap)));
        }
        let inodes = table.limit(id, Resource::Inodes);
        let inodes = inodes.map(|limit| limit.saturating_add(table.records_in(id)));
        project::limit(volume, id, bytes, inodes)
    }

    /// Locks the table, and drops the tenant's legacy id if its last upper with that id has gone.
    fn table_for(&self, tenant: &TenantId) -> io::Result<MappedMutexGuard<'_, ProjectTable>> {
        let mut slot = self.table.lock();
        if slot.is_none() {
            *slot = Some(self.read_table()?);
        }
        let mut table = MutexGuard::map(slot, |slot| slot.get_or_insert_default());
        let ids = &mut table.member(tenant).ids;
        if let Some(id) = ids.legacy.filter(|&id| Some(id) != ids.recorded)
            && self.records.legacy(tenant)?.is_none()
        {
            ids.legacy = None;
            self.update_only_measured(&table);
            self.apply(&table, id)?;
        }
        Ok(table)
    }

    fn read_table(&self) -> io::Result<ProjectTable> {
        let mut table = ProjectTable::default();
        for tenant in self.records.uppers.tenants()? {
            table.member(&tenant).ids = ProjectIds {
                recorded: self.records.recorded(&tenant)?,
                legacy: self.records.legacy(&tenant)?,
            };
        }
        self.update_only_measured(&table);
        Ok(table)
    }

    fn update_only_measured(&self, table: &ProjectTable) {
        let now = table.only_measured();
        let before = std::mem::replace(&mut *self.only_measured.lock(), now.clone());
        for tenant in now.difference(&before) {
            tracing::warn!(
                %tenant,
                "an earlier version of awcd gave this tenant and another the same project id; its limits on uppers are enforced by measuring until the workspaces from that time are removed"
            );
        }
    }
}
