//! Taking over from the last daemon. Programs that read its mounts are waiting, so this comes before
//! the probes, the databases and the workspaces' records, and needs none of them.

use std::{io, sync::Arc, time::Duration};

use awc_sys::memory::AtomicMemfd;
use tokio::{
    runtime::Handle,
    sync::{SetOnce, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::DISK_WAIT;
use crate::{
    config::Config,
    disks::observe::Observer,
    fd_store::{FdStore, HolderLocation},
    storage::{
        lower::{InheritedConnections, Lowers},
        repository::{Blocks, Repository},
    },
};

/// The name of the tenants' counters in the fd store. The number is the version of their format.
const COUNTERS: &str = "counters1";

/// Dropping this leaves every descriptor in the fd store to the next daemon.
pub(super) struct Takeover {
    fd_store: FdStore,
    /// Set once the state directory is this daemon's, and what was inherited is being served.
    pub lowers: Arc<SetOnce<Arc<Lowers<Blocks>>>>,
}

impl Takeover {
    /// Returns when the lowers are served, unless the state directory is full or slow.
    pub(super) async fn start(
        config: &Config,
        fd_store: FdStore,
        repository: Arc<Repository>,
        mut held: watch::Receiver<bool>,
    ) -> Self {
        let takeover = Self {
            fd_store: fd_store.clone(),
            lowers: Arc::default(),
        };
        let site = HolderLocation {
            state_dir: config.state_dir.clone(),
            cgroup_parent: config.workspaces.cgroup_parent.clone(),
        };
        let (is_held, served) = (*held.borrow(), takeover.lowers.clone());
        let task = tokio::spawn(async move {
            held.wait_for(|&held| held).await.ok()?;
            let finding = spawn_blocking(move || {
                let dir = site.state_dir.join("lowers");
                fd_store.take_over(site);
                InheritedConnections::find(dir, fd_store)
            });
            let inherited = finding.await.ok()?;
            // Reads of inherited mounts wait until the store opens, because otherwise they would fail.
            while !inherited.is_empty() && !repository.is_open().await {
                sleep(DISK_WAIT).await;
            }
            let serving = spawn_blocking(move || {
                let runtime = Handle::current();
                inherited
                    .serve(|tenant, manifest| runtime.block_on(repository.reopen(tenant, manifest)))
            });
            served.set(serving.await.ok()?.into()).ok()
        });
        // If the time runs out, the task goes on while the daemon starts.
        drop(timeout(if is_held { DISK_WAIT } else { Duration::ZERO }, task).await);
        takeover
    }

    /// Starts the tenants' counters from where the last daemon left them, and keeps them for the next.
    /// The observer must have been told its volumes.
    pub(super) async fn inherit_counters(&self, observer: Arc<Observer>) {
        let (fd_store, lowers) = (self.fd_store.clone(), self.lowers.clone());
        let task = tokio::spawn(async move {
            lowers.wait().await;
            let carry = move || {
                let memfd = match fd_store.get(COUNTERS) {
                    Some(file) => AtomicMemfd::open(file),
                    None => AtomicMemfd::new("awc-counters")
                        .inspect(|new| fd_store.keep(COUNTERS, new.file()))?,
                };
                observer.restore_totals(memfd);
                io::Result::Ok(())
            };
            if let Ok(Err(error)) = spawn_blocking(carry).await {
                tracing::warn!(%error, "the tenants' counters will not survive a restart");
            }
        });
        if self.lowers.initialized() {
            // If the time runs out, the task adds the inherited counters later.
            drop(timeout(DISK_WAIT, task).await);
        }
    }
}

impl Drop for Takeover {
    fn drop(&mut self) {
        self.fd_store.close();
        self.lowers.get().inspect(|lowers| lowers.close());
    }
}
