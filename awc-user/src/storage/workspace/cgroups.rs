//! A cgroup for each command that runs in a workspace, removed when its last process has gone.
//!
//! It is a leaf with no controller enabled on its parent's behalf, so it may lie beneath a cgroup
//! that has processes, and it is bound by every limit above it.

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

use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use super::{Entry, Settings, home::unless_missing, record::WorkspaceId};
use crate::{disks::observe::Observer, live::Live, tenant::TenantId};
use awc_sys::{
    cgroup::{Hierarchy, MARKED_PREFIX, Mark, descend, write},
    process::spawn_vital,
    task::Task,
    tree,
};

/// Events are lost when the queue overflows, or when somebody else removes a cgroup.
const SWEEP_MILLISECONDS: u16 = 30_000;

pub(super) struct Cgroups {
    hierarchy: Hierarchy,
    parent: PathBuf,
    tenants: Live<HashMap<TenantId, Entry>>,
    state_dir: String,
    observer: Option<Arc<Observer>>,
    events: OwnedFd,
    /// By the watch on each one's `cgroup.events`.
    live: Mutex<HashMap<i32, Leaf>>,
}

#[derive(Clone)]
struct Leaf {
    directory: PathBuf,
    workspace: String,
}

impl Cgroups {
    /// Takes over the cgroups that an earlier daemon left.
    pub(super) fn start(
        hierarchy: Hierarchy,
        settings: &Settings,
        state_dir: &Path,
        observer: Option<Arc<Observer>>,
    ) -> io::Result<Arc<Self>> {
        let cgroups = Arc::new(Self {
            hierarchy,
            parent: settings.cgroup_parent.clone(),
            tenants: settings.tenants.clone(),
            state_dir: state_dir.to_string_lossy().into(),
            observer,
            events: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
            live: Mutex::default(),
        });
        for directory in descend(&cgroups.hierarchy.directory(Path::new(""))) {
            let mark = Mark::of(&directory).filter(|mark| mark.state_dir == cgroups.state_dir);
            if let Some(Err(error)) = mark.map(|mark| cgroups.follow(&directory, mark.workspace)) {
                tracing::warn!(?directory, %error, "cannot watch a cgroup");
            }
        }
        let reaper = cgroups.clone();
        spawn_vital("cgroups", move || reaper.reap_for_ever())?;
        Ok(cgroups)
    }

    pub(super) fn directory(&self, path: &Path) -> PathBuf {
        self.hierarchy.directory(path)
    }

    /// The directories of a workspace's cgroups that have processes.
    pub(super) fn of(&self, workspace: WorkspaceId) -> Vec<PathBuf> {
        let workspace = workspace.to_string();
        let live = self.live.lock();
        let leaves = live.values().filter(|leaf| leaf.workspace == workspace);
        let directories = leaves.map(|leaf| leaf.directory.clone());
        directories.filter(|path| is_populated(path)).collect()
    }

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
            state_dir: self.state_dir.clone(),
        };
        let shown = task.cgroup()?;
        let own = (self.hierarchy.within(&shown))
            .ok_or_else(|| io::Error::other("the caller is outside awcd's cgroup namespace"))?;
        let above: Vec<_> = self.hierarchy.marks(own).collect();
        if above.contains(&mark) {
            return Ok(None);
        }
        let tenants = self.tenants.get();
        let mut subtrees = tenants.values().flat_map(|tenant| &tenant.cgroups);
        let is_bound = subtrees.any(|subtree| own.starts_with(subtree));
        let mut parent = self.hierarchy.directory(own);
        if is_root && !is_bound && above.is_empty() {
            parent = self.hierarchy.directory(&self.parent);
            fs::create_dir_all(&parent)?;
        }
        let random = getrandom::u32().map_err(io::Error::other)?;
        let directory = parent.join(format!("{MARKED_PREFIX}{workspace}-{random:08x}"));
        fs::create_dir(&directory)?;
        self.populate(&directory, &mark, task)
            .and_then(|()| self.follow(&directory, mark.workspace))
            .inspect_err(|_| drop(fs::remove_dir(&directory)))?;
        Ok(Some(directory))
    }

    fn populate(&self, directory: &Path, mark: &Mark, task: &Task) -> io::Result<()> {
        let cgroup = File::open(directory)?;
        // Whoever the parent is delegated to could have put their own in its place.
        if cgroup.metadata()?.uid() != 0 {
            return Err(io::Error::other("the new cgroup was replaced"));
        }
        mark.put_on(&cgroup)?;
        self.announce(directory);
        let file = |name| tree::path_of(&cgroup).join(name);
        // As it is beneath a cgroup that has both processes and threaded controllers.
        if fs::read_to_string(file("cgroup.type"))?.contains("invalid") {
            write(&file("cgroup.type"), "threaded")?;
        }
        write(&file("cgroup.procs"), &task.pid().to_string())?;
        // The kernel takes only a number. If that was the task's before and after, it was between.
        if !task.exists() {
            for stranger in fs::read_to_string(file("cgroup.threads"))?.lines() {
                tracing::warn!(pid = stranger, "a process took the number of a caller");
                write(&file("../cgroup.procs"), stranger)?;
            }
            return Err(io::Error::other("the caller has gone"));
        }
        Ok(())
    }

    fn follow(&self, directory: &Path, workspace: String) -> io::Result<()> {
        let mut live = self.live.lock();
        let events = directory.join("cgroup.events");
        let watch = inotify::add_watch(&self.events, events, WatchFlags::MODIFY)?;
        let leaf = Leaf {
            directory: directory.into(),
            workspace,
        };
        live.insert(watch, leaf);
        drop(live);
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
                let watches: Vec<_> = self.live.lock().keys().copied().collect();
                watches.into_iter().for_each(|watch| self.reap(watch));
            }
        }
    }

    fn reap(&self, watch: i32) {
        let leaf = self.live.lock().get(&watch).cloned();
        let Some(leaf) = leaf.filter(|leaf| !is_populated(&leaf.directory)) else {
            return;
        };
        let remove = |directory: &PathBuf| {
            self.announce(directory);
            unless_missing(fs::remove_dir(directory))
        };
        match descend(&leaf.directory).iter().rev().try_for_each(remove) {
            Ok(()) => {
                self.live.lock().remove(&watch);
                // It may have gone with its file.
                let _ = inotify::remove_watch(&self.events, watch);
            }
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            Err(error) => tracing::warn!(cgroup = ?leaf.directory, %error, "cannot remove"),
        }
    }

    /// A command's writes are often counted only after its cgroup, and the mark, have gone.
    fn announce(&self, directory: &Path) {
        if let (Some(observer), Ok(status)) = (&self.observer, fs::metadata(directory)) {
            observer.learn_cgroup(status.ino());
        }
    }
}

fn is_populated(directory: &Path) -> bool {
    fs::read_to_string(directory.join("cgroup.events"))
        .is_ok_and(|events| events.contains("populated 1"))
}
