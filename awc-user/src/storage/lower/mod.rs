//! The read-only FUSE filesystem beneath every workspace. `docs/filesystem.md` says what it promises.
//!
//! ```text
//! <dir>/<port>/                          a tenant's connection, so that forks share the kernel's caches
//! <dir>/<port>/<snapshot>-<uid>-<gid>/   a view: one snapshot as one owner sees it
//! ```
//!
//! An answer depends only on the request and the attached views. There are no handles and no
//! lookup counts. A connection's thread answers what is in memory. Other requests become tasks on a
//! few threads that all tenants share, so one that waits for the store holds no thread.
//!
//! A connection that is in use outlives the daemon: see `estate`. So no thread of the daemon may
//! ever wait for a lower, for the reason that `awc_sys::apart` gives.

mod aliases;
mod answer;
mod connection;
mod error;
mod estate;
mod inherit;
mod journal;
mod port;
mod reception;
mod slots;
#[cfg(test)]
mod tests;
mod top;
mod view;
mod wire;
mod xattrs;

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

pub(crate) use error::Error;
pub(crate) use inherit::Inheritance;
use parking_lot::Mutex;
use tokio::runtime::{self, Runtime};
pub(crate) use view::{Owner, numbering};

use self::{
    connection::Connection,
    estate::{Entry, Estate, Listed},
    port::Port,
    view::{View, Views},
};
use crate::{fd_store::FdStore, tenant::TenantId};
use awc_snapshot::{BlockSource, Snapshot};
use awc_sys::fuse;

const MAX_THREADS: usize = 8;
/// These read the cache's files.
const MAX_BLOCKING_THREADS: usize = 64;

/// Every tenant's lower. It starts no thread and writes nothing before the first attachment.
pub(crate) struct Lowers<S> {
    dir: PathBuf,
    fd_store: FdStore,
    state: Mutex<State<S>>,
}

struct State<S> {
    runtime: Option<Runtime>,
    /// A lower outlives its attachments, so that the next job finds the kernel's caches warm.
    ports: HashMap<Port, Lower<S>>,
    /// Until the workspaces have been read.
    inherited: BTreeMap<(TenantId, String), Attachment>,
}

struct Lower<S> {
    views: Arc<Views<S>>,
    estate: Arc<Estate>,
    connection: Connection,
}

/// Keeps a view served, by this daemon and the next. Once the last one has gone, what the kernel has
/// not cached gives EIO.
pub(crate) struct Attachment {
    path: PathBuf,
    _view: Arc<dyn Send + Sync>,
    _listed: Listed,
}

impl Attachment {
    fn new<S: BlockSource + 'static>(lower: &Path, view: Arc<View<S>>, listed: Listed) -> Self {
        Self {
            path: lower.join(&view.name),
            _view: view,
            _listed: listed,
        }
    }

    /// The overlay's `lowerdir`. No thread of the daemon may touch it.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl<S: BlockSource + 'static> Lowers<S> {
    fn new(dir: PathBuf, fd_store: FdStore) -> Self {
        let state = Mutex::new(State {
            runtime: None,
            ports: HashMap::new(),
            inherited: BTreeMap::new(),
        });
        Self {
            dir,
            fd_store,
            state,
        }
    }

    /// Reads nothing from the snapshot. A tenant's first call makes a directory and mounts on it.
    pub(crate) fn attach(
        &self,
        tenant: &TenantId,
        workspace: &str,
        snapshot: Arc<Snapshot<S>>,
        owner: Owner,
    ) -> Result<Attachment, Error> {
        let port = Port::of(tenant, snapshot.manifest());
        let path = self.path_of(&port);
        let failed = |cause| Error::Mount {
            path: path.clone(),
            cause,
        };
        let entry = Entry {
            workspace: workspace.into(),
            manifest: snapshot.manifest().encode().into(),
            owner,
        };
        let mut state = self.state.lock();
        let lower = state.serve(&self.fd_store, &port, &path).map_err(failed)?;
        let view = lower.views.attach(snapshot, owner)?;
        let listed = lower.estate.add(entry).map_err(failed)?;
        Ok(Attachment::new(&path, view, listed))
    }
}

impl<S> Lowers<S> {
    /// Leaves the connections that are in use to the next daemon, and unmounts the others.
    pub(crate) fn close(&self) {
        self.fd_store.close();
        let mut state = self.state.lock();
        for (port, lower) in state.ports.drain() {
            if !lower.estate.is_in_use() {
                remove(&self.path_of(&port));
            }
        }
    }

    fn path_of(&self, port: &Port) -> PathBuf {
        self.dir.join(port.name())
    }
}

impl<S> Drop for Lowers<S> {
    fn drop(&mut self) {
        self.close();
        if let Some(runtime) = self.state.get_mut().runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl<S: BlockSource + 'static> State<S> {
    fn serve(&mut self, fd_store: &FdStore, port: &Port, path: &Path) -> io::Result<&Lower<S>> {
        if fd_store.is_closed() {
            return Err(io::Error::other("the daemon is stopping"));
        }
        let known = self.ports.get(port);
        if !known.is_some_and(|lower| lower.connection.is_open()) {
            // If somebody aborted the connection, new workspaces get a new one.
            let views = known.map(|lower| lower.views.clone()).unwrap_or_default();
            fuse::unmount(path)?;
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            Estate::mount(fd_store, path)
                .and_then(|estate| self.connect(port, estate, views))
                .inspect_err(|_| drop(fuse::unmount(path)))?;
            top::decline_optional_requests(path);
        }
        Ok(&self.ports[port])
    }

    fn connect(
        &mut self,
        port: &Port,
        estate: Arc<Estate>,
        views: Arc<Views<S>>,
    ) -> io::Result<()> {
        let runtime = match &mut self.runtime {
            Some(runtime) => runtime,
            none => none.insert(start_runtime()?),
        };
        let connection = Connection::serve(runtime.handle(), port, &estate, views.clone())?;
        let lower = Lower {
            views,
            estate,
            connection,
        };
        self.ports.insert(port.clone(), lower);
        Ok(())
    }
}

fn start_runtime() -> io::Result<Runtime> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    runtime::Builder::new_multi_thread()
        .thread_name("lower")
        .on_thread_start(awc_sys::process::take_usual_priority)
        .worker_threads(cores.clamp(2, MAX_THREADS))
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()
}

fn remove(path: &Path) {
    if let Err(error) = fuse::unmount(path).and_then(|()| fs::remove_dir(path)) {
        tracing::warn!(?path, %error, "cannot remove a lower filesystem");
    }
}
