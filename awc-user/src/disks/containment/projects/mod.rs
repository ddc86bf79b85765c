//! Project quotas on the state volume: one project for each tenant, holding all of its uppers.
//! Everything here blocks while the disk hangs, unless it says otherwise.
//!
//! Uppers from an earlier version may be in a project that several tenants share: see [`ids`].
//! Such a project is allowed the sum of their limits, and each of them is held to its own by measuring.

mod ids;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use self::ids::{Ids, Records};
use super::{Both, Resource, Settings};
use crate::tenant::TenantId;
use awc_sys::project;

pub(super) struct Projects {
    records: Records,
    are_enforced: AtomicBool,
    /// Read from the disk at first use. The lock is held across I/O.
    table: Mutex<Option<Table>>,
    /// The tenants that have no one project to themselves. The lock is never held across I/O.
    only_measured: Mutex<BTreeSet<TenantId>>,
}

/// What the kernel is to allow one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Quota {
    limits: Both<Option<u64>>,
    /// No more bytes than it has now, give or take a trifle.
    pub is_capped: bool,
}

impl Quota {
    pub(super) fn of(tenant: &TenantId, settings: &Settings, is_emergency: bool) -> Self {
        let limit = |resource| Some(settings.limits(tenant)[resource].as_ref()?.most);
        match settings.dry_run {
            true => Self::default(),
            false => Self {
                limits: Both::each(limit),
                is_capped: is_emergency,
            },
        }
    }
}

#[derive(Default)]
struct Table(BTreeMap<TenantId, Member>);

#[derive(Default)]
struct Member {
    ids: Ids,
    /// The last one that was set.
    quota: Quota,
}

impl Table {
    fn member(&mut self, tenant: &TenantId) -> &mut Member {
        self.0.entry(tenant.clone()).or_default()
    }

    fn members_of(&self, id: u32) -> impl Iterator<Item = &Member> {
        (self.0.values()).filter(move |member| member.ids.all().any(|own| own == id))
    }

    fn is_shared(&self, id: u32) -> bool {
        self.members_of(id).nth(1).is_some()
    }

    /// How many of a project's inodes are records of its id, and no tenant's files.
    fn records_in(&self, id: u32) -> u64 {
        let is_recorded = |member: &&Member| member.ids.recorded == Some(id);
        self.members_of(id).filter(is_recorded).count() as u64
    }

    /// The sum of its members' limits. `None` if one of them has no limit, or if it has no member.
    fn limit(&self, id: u32, resource: Resource) -> Option<u64> {
        let limits = (self.members_of(id)).map(|member| member.quota.limits[resource]);
        limits.reduce(|sum, limit| Some(sum?.saturating_add(limit?)))?
    }

    fn only_measured(&self) -> BTreeSet<TenantId> {
        let is_inexact = |ids: Ids| ids.all().count() > 1 || ids.all().any(|id| self.is_shared(id));
        let tenants = self.0.iter().filter(|(_, member)| is_inexact(member.ids));
        tenants.map(|(tenant, _)| tenant.clone()).collect()
    }
}

impl Projects {
    pub(super) fn new(state_dir: PathBuf) -> Self {
        Self {
            records: Records { state_dir },
            are_enforced: false.into(),
            table: Mutex::default(),
            only_measured: Mutex::default(),
        }
    }

    /// Where the workspaces' layout keeps a tenant's uppers.
    pub(super) fn homes(&self, tenant: &TenantId) -> PathBuf {
        self.records.homes(tenant)
    }

    /// As of the last look. It does not block.
    pub(super) fn are_enforced(&self) -> bool {
        self.are_enforced.load(Relaxed)
    }

    /// Whether the kernel stops this tenant at exactly its limits. It does not block.
    pub(super) fn are_enforced_for(&self, tenant: &TenantId) -> bool {
        self.are_enforced() && !self.only_measured.lock().contains(tenant)
    }

    pub(super) fn look(&self) -> bool {
        let mut ancestors = self.records.state_dir.ancestors();
        let nearest = ancestors.find_map(|path| File::open(path).ok());
        let are_enforced = nearest.is_some_and(project::are_enforced);
        self.are_enforced.store(are_enforced, Relaxed);
        are_enforced
    }

    /// Puts a new workspace's empty directories in the tenant's project. Its records stay outside,
    /// so that a tenant at its limit can still checkpoint and unmount.
    pub(super) fn adopt(&self, tenant: &TenantId, home: &Path) -> io::Result<()> {
        let mut table = self.table_for(tenant)?;
        let ids = table.member(tenant).ids;
        let id = match (ids.recorded, ids.derived) {
            (Some(id), _) => id,
            (None, Some(id)) if !table.is_shared(id) => self.records.keep(tenant, id)?,
            (None, _) => {
                let is_taken = |id| table.members_of(id).next().is_some();
                self.records.allocate(tenant, is_taken)?
            }
        };
        table.member(tenant).ids.recorded = Some(id);
        self.publish(&table);
        for layer in ["upper", "work"] {
            project::assign_tree(File::open(home.join(layer))?, id)?;
        }
        Ok(())
    }

    pub(super) fn set(&self, tenant: &TenantId, quota: Quota) -> io::Result<()> {
        if !self.are_enforced() {
            return Ok(());
        }
        let mut table = self.table_for(tenant)?;
        let member = table.member(tenant);
        member.quota = quota;
        (member.ids.all()).try_for_each(|id| self.apply(&table, id))
    }

    /// By the kernel's count, which is zero without project quotas and leaves out a shared project.
    pub(super) fn usage(&self, tenant: &TenantId) -> io::Result<Both<u64>> {
        let mut used = Both::default();
        if !self.are_enforced() {
            return Ok(used);
        }
        let mut table = self.table_for(tenant)?;
        let ids = table.member(tenant).ids.all();
        for id in ids.filter(|&id| !table.is_shared(id)) {
            let usage = project::usage(File::open(&self.records.state_dir)?, id)?;
            used.bytes += usage.bytes;
            used.inodes += usage.inodes.saturating_sub(table.records_in(id));
        }
        Ok(used)
    }

    /// Gives the kernel the limits of one project.
    fn apply(&self, table: &Table, id: u32) -> io::Result<()> {
        let volume = File::open(&self.records.state_dir)?;
        let mut bytes = table.limit(id, Resource::Bytes);
        if table.members_of(id).any(|member| member.quota.is_capped) {
            let cap = project::usage(&volume, id)?.bytes + Resource::Bytes.trifle();
            bytes = Some(bytes.map_or(cap, |limit| limit.min(cap)));
        }
        let inodes = table.limit(id, Resource::Inodes);
        let inodes = inodes.map(|limit| limit.saturating_add(table.records_in(id)));
        project::limit(volume, id, bytes, inodes)
    }

    /// The table, in which this tenant has left its derived project if its last upper there has gone.
    fn table_for(&self, tenant: &TenantId) -> io::Result<MappedMutexGuard<'_, Table>> {
        let mut slot = self.table.lock();
        if slot.is_none() {
            *slot = Some(self.read_table()?);
        }
        let mut table = MutexGuard::map(slot, |slot| slot.get_or_insert_default());
        let ids = &mut table.member(tenant).ids;
        if let Some(id) = ids.derived.filter(|&id| Some(id) != ids.recorded)
            && self.records.derived(tenant)?.is_none()
        {
            ids.derived = None;
            self.publish(&table);
            self.apply(&table, id)?;
        }
        Ok(table)
    }

    fn read_table(&self) -> io::Result<Table> {
        let mut table = Table::default();
        for tenant in self.records.tenants()? {
            table.member(&tenant).ids = Ids {
                recorded: self.records.recorded(&tenant)?,
                derived: self.records.derived(&tenant)?,
            };
        }
        self.publish(&table);
        Ok(table)
    }

    fn publish(&self, table: &Table) {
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
