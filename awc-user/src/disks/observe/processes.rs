//! From a tenant to its cgroups and a few of its processes.
//!
//! Only `cgroup.procs` and `/proc/PID/comm` are read. Reading a process's command line would take
//! the lock on its memory, which a process that hangs on a disk can hold for as long as the hang lasts.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use awc_common::LogOwner;
use awc_sys::cgroup;

use super::Observer;

const MAX_PROCESSES: usize = 3;
/// The most cgroups of one tenant, and the most processes of one cgroup, that are looked at.
const MAX_CGROUPS: usize = 8;
const MAX_PIDS: usize = 1024;

#[derive(Default)]
pub(crate) struct TenantCgroups {
    /// The cgroup that a discovered tenant is named after.
    pub named_after: Option<PathBuf>,
    /// The cgroups that the tenant is named after or configured with.
    roots: Vec<PathBuf>,
    /// The tenant's cgroups that last did I/O and still exist, the latest first.
    active: Vec<PathBuf>,
    mount_point: PathBuf,
}

pub(crate) struct TenantProcess {
    pub pid: u32,
    /// The kernel's name for the process, which has at most 15 bytes.
    pub command: String,
    pub cgroup: String,
}

impl Observer {
    pub(crate) fn cgroups_of(&self, tenant: &str) -> TenantCgroups {
        let Some(accounting) = &self.accounting else {
            return TenantCgroups::default();
        };
        let accounting = &mut *accounting.lock();
        let (row, resolver) = (accounting.table.rows.get(tenant), &mut accounting.resolver);
        let named_after = row.and_then(|row| row.root.clone());
        let configured = resolver.configured_cgroups(tenant);
        let roots = Vec::from_iter(configured.chain(&named_after).cloned());
        let mut ids = row
            .map(|row| row.active_cgroups.clone())
            .unwrap_or_default();
        // A pod whose logs its runtime writes may have done no I/O in any of its containers' cgroups.
        if ids.iter().any(|&id| LogOwner::of_cgroup(id).is_some()) {
            let directories = roots.iter().map(|root| resolver.hierarchy.directory(root));
            let children = directories.flat_map(|directory| cgroup::children(&directory));
            let found = children
                .take(MAX_CGROUPS)
                .filter_map(|child| Some(child.metadata().ok()?.ino()));
            ids.extend(Vec::from_iter(found.filter(|id| !ids.contains(id))));
        }
        let active = ids.into_iter().filter_map(|id| {
            let path = resolver.hierarchy.path_of(id)?;
            // A reload may have given the cgroup to another tenant.
            (*resolver.tenant_of(id)?.name == *tenant).then_some(path)
        });
        TenantCgroups {
            active: active.collect(),
            roots,
            named_after,
            mount_point: resolver.hierarchy.directory(Path::new("")),
        }
    }
}

impl TenantCgroups {
    /// The tenant's topmost cgroups, as the config writes them.
    pub(crate) fn names(&self) -> Vec<String> {
        let is_apart = |path: &&PathBuf| !self.roots.iter().any(|root| path.starts_with(root));
        let all = self.roots.iter().chain(self.active.iter().filter(is_apart));
        all.map(|path| name(path)).collect()
    }

    /// A few of the tenant's running processes. Those among `writers` come first, in that order.
    pub(crate) fn processes(&self, writers: &[u32]) -> Vec<TenantProcess> {
        let idle = self.roots.iter().filter(|root| !self.active.contains(root));
        let mut found = Vec::new();
        for cgroup in self.active.iter().chain(idle).take(MAX_CGROUPS) {
            let ranked = self.pids(cgroup).map(|pid| {
                let rank = writers.iter().position(|&writer| writer == pid);
                (rank.unwrap_or(usize::MAX), pid, cgroup)
            });
            // Most processes in the root cgroup are the kernel's own threads.
            let is_root = cgroup.as_os_str().is_empty();
            found.extend(ranked.filter(|&(rank, ..)| !is_root || rank < usize::MAX));
        }
        found.sort_by_key(|&(rank, ..)| rank);
        let describe = |(_, pid, cgroup): (usize, u32, &PathBuf)| {
            let command = fs::read(format!("/proc/{pid}/comm")).ok()?;
            Some(TenantProcess {
                pid,
                command: String::from_utf8_lossy(command.strip_suffix(b"\n")?).into(),
                cgroup: name(cgroup),
            })
        };
        let running = found.into_iter().filter_map(describe);
        running.take(MAX_PROCESSES).collect()
    }

    fn pids(&self, cgroup: &Path) -> impl Iterator<Item = u32> + use<> {
        let file = File::open(self.mount_point.join(cgroup).join("cgroup.procs"));
        let lines = (file.into_iter()).flat_map(|file| BufReader::new(file).lines());
        (lines.take(MAX_PIDS)).map_while(|line| line.ok()?.parse().ok())
    }
}

fn name(cgroup: &Path) -> String {
    match cgroup.as_os_str().is_empty() {
        true => "/".into(),
        false => cgroup.to_string_lossy().into(),
    }
}
