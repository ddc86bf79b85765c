//! Which cgroups are a tenant's to freeze: those that the daemon made for its commands, and its
//! subtrees if the config says `freeze = true`. Never one that holds awcd or another tenant.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Freezer, Hold, Reason, Settings, ward::Ward};
use crate::tenant::TenantId;
use awc_sys::cgroup::{Hierarchy, Mark, children, descend, has_gone};

/// What is kept on each cgroup that is held.
#[derive(Serialize, Deserialize)]
struct Record {
    tenant: String,
    holds: Vec<Hold>,
}

pub(super) struct Cgroups {
    hierarchy: Hierarchy,
    /// `cgroups.parent`, whose commands may be any tenant's.
    parent: PathBuf,
    freezer: Arc<Freezer>,
}

impl Cgroups {
    pub(super) fn new(hierarchy: Hierarchy, parent: PathBuf, freezer: Arc<Freezer>) -> Self {
        Self {
            hierarchy,
            parent,
            freezer,
        }
    }

    /// Finds the commands and the holds that an earlier daemon left.
    pub(super) fn recover(
        &self,
        state_dir: &Path,
        mut amend: impl FnMut(TenantId, &dyn Fn(&mut Ward)),
    ) {
        for directory in descend(&self.hierarchy.directory(Path::new(""))) {
            let mark =
                Mark::of(&directory).filter(|mark| mark.state_dir == state_dir.to_string_lossy());
            if let Some(tenant) = mark.and_then(|mark| mark.tenant.parse().ok()) {
                amend(tenant, &|ward| ward.commands.push(directory.clone()));
            }
            let Some((id, record)) = self.freezer.recover(&directory, state_dir) else {
                continue;
            };
            let record = serde_json::from_slice::<Record>(&record).ok();
            match record.and_then(|record| Some((record.tenant.parse().ok()?, record.holds))) {
                Some((tenant, holds)) => amend(tenant, &|ward| {
                    ward.frozen.insert(id);
                    ward.restore(&holds);
                }),
                None => self.freezer.release(id),
            }
        }
    }

    /// The directories of its subtrees, whether or not they may be frozen, and of its commands.
    pub(super) fn all_of(
        &self,
        tenant: &TenantId,
        ward: &Ward,
        settings: &Settings,
    ) -> Vec<PathBuf> {
        let subtrees = settings
            .tenants
            .get(tenant)
            .into_iter()
            .flat_map(|entry| &entry.cgroups);
        let subtrees = subtrees.map(|path| self.hierarchy.directory(path));
        subtrees.chain(ward.commands.iter().cloned()).collect()
    }

    /// Freezes and thaws until the kernel agrees with the ward. It can be repeated at will.
    pub(super) fn enforce(&self, tenant: &TenantId, ward: &mut Ward, settings: &Settings) {
        let holds = Vec::from_iter(ward.in_force(settings).cloned());
        let is_by_hand = holds.iter().any(|hold| hold.reason == Reason::Operator);
        let (anchor, mut frozen) = (self.anchor(tenant), BTreeSet::new());
        if !holds.is_empty() || ward.is_paused {
            let mut directories = self.freezable(tenant, settings);
            directories.extend(ward.commands.iter().cloned());
            if is_by_hand && fs::create_dir_all(&anchor).is_ok() {
                directories.push(anchor.clone());
            }
            let record = Record {
                tenant: tenant.to_string(),
                holds,
            };
            let record = serde_json::to_vec(&record).expect("it is plain data");
            let had_failed = std::mem::take(&mut ward.has_failed);
            for directory in directories {
                match self.freezer.hold(&directory, &record) {
                    Ok(id) => frozen.extend(id),
                    Err(error) if has_gone(&error) => {}
                    Err(error) => {
                        ward.has_failed = true;
                        if !had_failed {
                            tracing::error!(%tenant, cgroup = ?directory, %error, "cannot freeze");
                        }
                    }
                }
            }
        }
        for &id in ward.frozen.difference(&frozen) {
            self.freezer.release(id);
        }
        if ward.frozen != frozen && !is_by_hand {
            // Most often there is none.
            let _ = fs::remove_dir(anchor);
        }
        ward.frozen = frozen;
    }

    /// An empty cgroup that carries the operator's freeze while the tenant runs nothing.
    fn anchor(&self, tenant: &TenantId) -> PathBuf {
        let state_dir = self.freezer.state_dir.wait().as_os_str().as_encoded_bytes();
        let hash = blake3::hash(&[tenant.as_str().as_bytes(), state_dir].concat()).to_hex();
        (self.hierarchy.directory(&self.parent)).join(format!("frozen-{}", &hash[..16]))
    }

    /// Where a subtree holds what must not be frozen, only the branches beside that are.
    fn freezable(&self, tenant: &TenantId, settings: &Settings) -> Vec<PathBuf> {
        let Some(entry) = settings.tenants.get(tenant).filter(|entry| entry.freeze) else {
            return Vec::new();
        };
        let others = settings
            .tenants
            .iter()
            .filter(|(other, _)| *other != tenant);
        let own = self.hierarchy.own();
        let spared = others
            .flat_map(|(_, entry)| &entry.cgroups)
            .chain([&self.parent])
            .chain(&own);
        let spared = Vec::from_iter(spared.map(|path| self.hierarchy.directory(path)));
        let mut open = Vec::from_iter(
            entry
                .cgroups
                .iter()
                .map(|path| self.hierarchy.directory(path)),
        );
        let mut found = Vec::new();
        while let Some(directory) = open.pop() {
            if !spared.iter().any(|path| path.starts_with(&directory)) {
                found.push(directory);
            } else if !spared.contains(&directory) {
                open.extend(children(&directory));
            }
        }
        found
    }
}
