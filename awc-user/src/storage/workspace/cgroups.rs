//! A cgroup for each command that runs in a workspace, removed when its last process has gone.
//!
//! The daemon enables no controller for such a cgroup. So the cgroup may lie beneath one that has
//! processes, and every limit above it still applies.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, ErrorKind},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use awc_sys::{
    cgroup::{Hierarchy, MARKED_PREFIX, Mark, descendants, write},
    mounts::MountTable,
    process::spawn_critical,
    task::Task,
    tree,
};
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{Settings, directory::unless_missing, record::WorkspaceId};
use crate::{disks::observe::Observer, tenant::TenantId};

/// How often all cgroups are checked, because no event comes when somebody else removes one.
const SWEEP_MILLISECONDS: u16 = 30_000;

/// Starts [`Cgroups`] at its first use, because a host without workspaces needs no cgroup v2.
pub(super) struct LazyCgroups {
    context: Context,
    started: Mutex<Option<Arc<Cgroups>>>,
}

#[derive(Clone)]
struct Context {
    settings: Settings,
    state_dir: String,
    observer: Option<Arc<Observer>>,
}

pub(super) struct Cgroups {
    pub hierarchy: Hierarchy,
    context: Context,
    events: OwnedFd,
    /// Each cgroup's directory and workspace id, by the inotify watch on its `cgroup.events`.
    leaves: Mutex<HashMap<i32, (PathBuf, String)>>,
}

impl LazyCgroups {
    pub(super) fn new(settings: &Settings, state: &Path, observer: Option<Arc<Observer>>) -> Self {
        let context = Context {
            settings: settings.clone(),
            state_dir: state.to_string_lossy().into(),
            observer,
        };
        let started = Mutex::default();
        Self { context, started }
    }

    /// The first call that succeeds takes over the cgroups that an earlier daemon left.
    pub(super) fn start(&self) -> io::Result<Arc<Cgroups>> {
        let mut started = self.started.lock();
        if let Some(cgroups) = &*started {
            return Ok(cgroups.clone());
        }
        let cgroups = Arc::new(Cgroups {
            hierarchy: Hierarchy::open(&MountTable::read()?).map_err(io::Error::other)?,
            context: self.context.clone(),
            events: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            leaves: Mutex::default(),
        });
        for directory in descendants(&cgroups.hierarchy.directory(Path::new(""))) {
            let mark = Mark::of(&directory).filter(|mark| mark.state_dir == self.context.state_dir);
            if let Some(Err(error)) = mark.map(|mark| cgroups.watch(&directory, mark.workspace)) {
                tracing::warn!(?directory, %error, "cannot watch a cgroup");
            }
        }
        let reaper = cgroups.clone();
        spawn_critical("cgroups", move || reaper.reap_for_ever())?;
        Ok(started.insert(cgroups).clone())
    }

    /// Returns the directories of a workspace's cgroups that have processes.
    pub(super) fn of(&self, workspace: WorkspaceId) -> Vec<PathBuf> {
        let Some(cgroups) = self.started.lock().clone() else {
            return Vec::new();
        };
        let (workspace, leaves) = (workspace.to_string(), cgroups.leaves.lock());
        let own = leaves.values().filter(|(_, id)| *id == workspace);
        let directories = own.map(|(directory, _)| directory.clone());
        directories.filter(|path| is_populated(path)).collect()
    }
}

impl Cgroups {
    /// Moves `task` into a new cgroup of the workspace, unless it is in one. Returns the new one.
    pub(super) fn enter(
        &self,
        task: &Task,
        is_root: bool,
        tenant: &TenantId,
        workspace: WorkspaceId,
    ) -> io::Result<Option<PathBuf>> {
        let mark = Mark {
            tenant: tenant.to_string(),
            workspace: workspace.to_string(),
            state_dir: self.context.state_dir.clone(),
        };
        let shown = task.cgroup()?;
        let own = (self.hierarchy.within(&shown))
            .ok_or_else(|| io::Error::other("the caller is outside awcd's cgroup namespace"))?;
        let above: Vec<_> = self.hierarchy.marks(own).collect();
        if above.contains(&mark) {
            return Ok(None);
        }
        let settings = &self.context.settings;
        let tenants = settings.tenants.get();
        let mut subtrees = tenants.values().flat_map(|tenant| &tenant.cgroups);
        let is_bound = subtrees.any(|subtree| own.starts_with(subtree));
        let mut parent = self.hierarchy.directory(own);
        if is_root && !is_bound && above.is_empty() {
            parent = self.hierarchy.directory(&settings.cgroup_parent);
            fs::create_dir_all(&parent)?;
        }
        let random = getrandom::u32().map_err(io::Error::other)?;
        let directory = parent.join(format!("{MARKED_PREFIX}{workspace}-{random:08x}"));
        fs::create_dir(&directory)?;
        let populated = self.populate(&directory, &mark, task);
        let entered = populated.and_then(|()| self.watch(&directory, mark.workspace));
        if entered.is_err()
            && let Err(error) = unless_missing(fs::remove_dir(&directory))
        {
            tracing::warn!(cgroup = ?directory, %error, "cannot remove the cgroup of a command that failed to start");
        }
        entered.map(|()| Some(directory))
    }

    fn populate(&self, directory: &Path, mark: &Mark, task: &Task) -> io::Result<()> {
        let cgroup = File::open(directory)?;
        // A user to whom the parent is delegated could have replaced the new cgroup.
        if cgroup.metadata()?.uid() != 0 {
            return Err(io::Error::other("the new cgroup was replaced"));
        }
        mark.set_on(&cgroup)?;
        self.tell_observer(directory);
        let file = |name| tree::path_of(&cgroup).join(name);
        // The type is invalid beneath a cgroup that has both processes and threaded controllers.
        if fs::read_to_string(file("cgroup.type"))?.contains("invalid") {
            write(&file("cgroup.type"), "threaded")?;
        }
        write(&file("cgroup.procs"), &task.pid().to_string())?;
        // The kernel takes only a pid. If the task still exists, its pid cannot have been reused.
        if !task.exists() {
            for pid in fs::read_to_string(file("cgroup.threads"))?.lines() {
                tracing::warn!(pid, "moving out a process that reused a caller's pid");
                write(&file("../cgroup.procs"), pid)?;
            }
            return Err(io::Error::other("the caller has gone"));
        }
        Ok(())
    }

    fn watch(&self, directory: &Path, workspace: String) -> io::Result<()> {
        let mut leaves = self.leaves.lock();
        let events = directory.join("cgroup.events");
        let watch = inotify::add_watch(&self.events, events, WatchFlags::MODIFY)?;
        leaves.insert(watch, (directory.into(), workspace));
        drop(leaves);
        self.reap(watch);
        Ok(())
    }

    fn reap_for_ever(&self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        loop {
            let ready = PollFd::new(self.events.as_fd(), PollFlags::POLLIN);
            let mut sweep = poll(&mut [ready], SWEEP_MILLISECONDS) == Ok(0);
            let mut events = inotify::Reader::new(&self.events, &mut buffer);
            while let Ok(event) = events.next() {
                sweep |= event.events().contains(inotify::ReadFlags::QUEUE_OVERFLOW);
                self.reap(event.wd());
            }
            if sweep {
                let watches: Vec<_> = self.leaves.lock().keys().copied().collect();
                watches.into_iter().for_each(|watch| self.reap(watch));
            }
        }
    }

    fn reap(&self, watch: i32) {
        let leaf = self.leaves.lock().get(&watch).cloned();
        let Some((cgroup, _)) = leaf.filter(|(cgroup, _)| !is_populated(cgroup)) else {
            return;
        };
        let remove = |directory: &PathBuf| {
            self.tell_observer(directory);
            unless_missing(fs::remove_dir(directory))
        };
        match descendants(&cgroup).iter().rev().try_for_each(remove) {
            Ok(()) => {
                self.leaves.lock().remove(&watch);
                // The kernel may have removed the watch together with its file.
                let _ = inotify::remove_watch(&self.events, watch);
            }
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            Err(error) => tracing::warn!(?cgroup, %error, "cannot remove an empty cgroup"),
        }
    }

    /// Has the observer look up the cgroup's tenant now. A command's writes are often counted only
    /// after its cgroup has been removed.
    fn tell_observer(&self, directory: &Path) {
        if let (Some(observer), Ok(status)) = (&self.context.observer, fs::metadata(directory)) {
            observer.learn_cgroup(status.ino());
        }
    }
}

fn is_populated(directory: &Path) -> bool {
    fs::read_to_string(directory.join("cgroup.events"))
        .is_ok_and(|events| events.contains("populated 1"))
}
