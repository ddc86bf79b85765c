//! The read-only FUSE filesystem beneath every workspace. `docs/filesystem.md` says what it promises.
//!
//! ```text
//! <dir>/<tenant>/                          one connection, so that forks share the kernel's caches
//! <dir>/<tenant>/<snapshot>-<uid>-<gid>/   a view: one snapshot as one owner sees it
//! ```
//!
//! An answer depends only on the request and the attached views. There are no handles and no
//! lookup counts. Requests are tasks on a few threads that all tenants share, so one that waits for
//! the store holds no thread.

mod answer;
mod connection;
mod error;
mod slots;
#[cfg(test)]
mod tests;
mod view;
mod wire;
mod xattrs;

use std::{
    collections::HashMap,
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

pub(crate) use error::Error;
use parking_lot::Mutex;
use tokio::runtime::{self, Runtime};
pub(crate) use view::{Owner, numbering};

use self::{connection::Connection, view::Views};
use crate::{
    snapshot::{BlockSource, Snapshot},
    sys::fuse,
    tenant::TenantId,
};

const MAX_THREADS: usize = 8;
/// These read the cache's files.
const MAX_BLOCKING_THREADS: usize = 64;

/// Every tenant's lower. It starts no thread and writes nothing before the first attachment.
pub(crate) struct Lowers<S> {
    dir: PathBuf,
    state: Mutex<State<S>>,
}

struct State<S> {
    runtime: Option<Runtime>,
    /// A lower outlives its attachments, so that the next job finds the kernel's caches warm.
    tenants: HashMap<TenantId, Lower<S>>,
    closed: bool,
}

struct Lower<S> {
    views: Arc<Views<S>>,
    connection: Connection,
}

/// Keeps a view served. Once the last one has gone, what the kernel has not cached gives EIO.
#[derive(Clone)]
pub(crate) struct Attachment {
    path: PathBuf,
    _view: Arc<dyn Send + Sync>,
}

impl Attachment {
    /// The overlay's `lowerdir`. Touch it only within [`Lowers::apart`].
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl<S: BlockSource + 'static> Lowers<S> {
    /// Takes over `dir`, and removes the mounts that a killed daemon left in it.
    pub(crate) fn open(dir: PathBuf) -> Self {
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            remove(&entry.path());
        }
        let state = Mutex::new(State {
            runtime: None,
            tenants: HashMap::new(),
            closed: false,
        });
        Self { dir, state }
    }

    /// Reads nothing from the snapshot. A tenant's first call makes a directory and mounts on it.
    pub(crate) fn attach(
        &self,
        tenant: &TenantId,
        snapshot: Arc<Snapshot<S>>,
        owner: Owner,
    ) -> Result<Attachment, Error> {
        let path = self.dir.join(tenant.as_str());
        let views = self.state.lock().serve(tenant, &path);
        let view = match views {
            Ok(views) => views.attach(snapshot, owner)?,
            Err(cause) => return Err(Error::Mount { path, cause }),
        };
        Ok(Attachment {
            path: path.join(&view.name),
            _view: view,
        })
    }

    /// Runs `work`, which may wait for a lower, on a thread that does not hold the connections open.
    ///
    /// Not even SIGKILL ends a wait for a request that the server has read, and a connection ends
    /// only with its last descriptor. Any other thread of a dying daemon would wait for ever.
    ///
    /// `work` can use the descriptors that are open now. It must close those that it opens, and
    /// no others. This call blocks.
    pub(crate) fn apart<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let isolated = || {
            let state = self.state.lock();
            let lowers = state.tenants.values();
            fuse::disown(lowers.map(|lower| lower.connection.device()))?;
            drop(state);
            Ok(work())
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("lower-client".into());
            let outcome = thread.spawn_scoped(scope, isolated)?.join();
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl<S> Lowers<S> {
    /// Fails every request, waiting or yet to come, and unmounts. It waits for no reader.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        for (tenant, _) in state.tenants.drain() {
            remove(&self.dir.join(tenant.as_str()));
        }
        if let Some(runtime) = state.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl<S> Drop for Lowers<S> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<S: BlockSource + 'static> State<S> {
    fn serve(&mut self, tenant: &TenantId, path: &Path) -> io::Result<Arc<Views<S>>> {
        if self.closed {
            return Err(io::Error::other("the daemon is stopping"));
        }
        let views = match self.tenants.get(tenant) {
            Some(lower) if lower.connection.is_open() => return Ok(lower.views.clone()),
            // Somebody aborted the connection. New workspaces get a new one.
            Some(lower) => {
                fuse::unmount(path)?;
                lower.views.clone()
            }
            None => Arc::default(),
        };
        let runtime = match &mut self.runtime {
            Some(runtime) => runtime,
            none => none.insert(start_runtime()?),
        };
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let connection = Connection::mount(runtime.handle(), path, tenant, views.clone())?;
        let lower = Lower {
            views: views.clone(),
            connection,
        };
        self.tenants.insert(tenant.clone(), lower);
        Ok(views)
    }
}

fn start_runtime() -> io::Result<Runtime> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    runtime::Builder::new_multi_thread()
        .thread_name("lower")
        .on_thread_start(crate::sys::process::take_usual_priority)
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
