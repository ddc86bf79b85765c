//! From cgroup ids to tenants, for cgroups that exist and for those that are gone.
//!
//! A cgroup's pages may reach the disk long after it was removed, so what was learned about an
//! id is kept, within a bound. The kernel never reuses an id.

use std::{
    collections::HashMap,
    ffi::{CStr, OsStr},
    mem,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::Arc,
};

use awc_common::{RemovedCgroup, SYSTEM_CGROUP};

use super::naming::{self, Subtrees, Tenancy};
use awc_sys::cgroup::Hierarchy;

/// Between this many ids and twice as many are remembered, the most recently used.
const REMEMBERED: usize = 16_384;

pub(super) struct Cgroups {
    pub hierarchy: Hierarchy,
    configured: Vec<Subtrees>,
    known: Generations<Arc<Tenancy>>,
    /// The parent and name of each cgroup that was removed in the last few samples.
    removed: Generations<(u64, PathBuf)>,
}

impl Cgroups {
    pub(super) fn new(hierarchy: Hierarchy, configured: Vec<Subtrees>) -> Self {
        Self {
            hierarchy,
            configured,
            known: Generations::default(),
            removed: Generations::default(),
        }
    }

    /// Call once for each sample, after reading its accounts. A removal is kept for the next
    /// sample too, which may be the first to see that cgroup's account.
    pub(super) fn note_removals(&mut self, removals: Vec<(u64, RemovedCgroup)>) {
        self.removed.age();
        for (id, removed) in removals {
            let name = CStr::from_bytes_until_nul(&removed.name).unwrap_or_default();
            let name = OsStr::from_bytes(name.to_bytes()).into();
            self.removed.young.insert(id, (removed.parent, name));
        }
    }

    /// Cgroups that are gone keep the names that they had.
    pub(super) fn rename(&mut self, configured: Vec<Subtrees>) {
        self.configured = configured;
        for known in [&mut self.known.young, &mut self.known.old] {
            known.retain(|&id, _| self.hierarchy.path_of(id).is_none());
        }
    }

    pub(super) fn tenancy(&mut self, id: u64) -> Option<Arc<Tenancy>> {
        if let Some(known) = self.known.young.get(&id) {
            return Some(known.clone());
        }
        let tenancy = match self.known.old.remove(&id) {
            Some(known) => known,
            None if id == SYSTEM_CGROUP => Tenancy::fixed(naming::SYSTEM).into(),
            None => {
                let path = self.path_of(id)?;
                // What runs in a workspace is its tenant's, wherever it was started from.
                match self.hierarchy.marks(&path).next() {
                    Some(mark) => Tenancy::fixed(&mark.tenant).into(),
                    None => naming::tenancy(&self.configured, &path).into(),
                }
            }
        };
        if self.known.young.len() >= REMEMBERED {
            self.known.age();
        }
        self.known.young.insert(id, tenancy.clone());
        Some(tenancy)
    }

    /// Whether a tenant has cgroups, and all of them are frozen.
    pub(super) fn is_frozen(&self, name: &str, root: Option<&PathBuf>) -> bool {
        let configured = self
            .configured
            .iter()
            .filter(|entry| entry.tenant.as_str() == name);
        let roots = configured.flat_map(|entry| &entry.cgroups).chain(root);
        roots
            .filter_map(|root| self.hierarchy.is_frozen(root))
            .min()
            == Some(true)
    }

    fn path_of(&self, mut id: u64) -> Option<PathBuf> {
        let mut names = Vec::new();
        while let Some((parent, name)) = self.removed.get(id) {
            names.push(name);
            id = *parent;
        }
        let mut path = self.hierarchy.path_of(id)?;
        path.extend(names.into_iter().rev());
        Some(path)
    }
}

/// A map that forgets whatever has not been renewed between two agings.
struct Generations<T> {
    young: HashMap<u64, T>,
    old: HashMap<u64, T>,
}

impl<T> Default for Generations<T> {
    fn default() -> Self {
        Self {
            young: HashMap::new(),
            old: HashMap::new(),
        }
    }
}

impl<T> Generations<T> {
    fn age(&mut self) {
        self.old = mem::take(&mut self.young);
    }

    fn get(&self, id: u64) -> Option<&T> {
        self.young.get(&id).or_else(|| self.old.get(&id))
    }
}
