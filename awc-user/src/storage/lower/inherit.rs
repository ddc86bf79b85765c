//! The start: going on with the connections that an earlier daemon left, and ending those that
//! cannot be gone on with.

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    path::PathBuf,
    sync::Arc,
};

use super::{
    Attachment, Lowers,
    estate::{self, Estate},
    port::Port,
    remove, top,
    view::Views,
};
use crate::{fd_store::FdStore, tenant::TenantId};
use awc_snapshot::{BlockSource, Snapshot};

/// The connections that are still open. Their requests wait until they are served.
pub(crate) struct Inheritance {
    dir: PathBuf,
    fd_store: FdStore,
    estates: Vec<(Port, Arc<Estate>)>,
}

impl Inheritance {
    /// Takes over `dir`, and removes every other mount from it. This call blocks.
    pub(crate) fn gather(dir: PathBuf, fd_store: FdStore) -> Self {
        let mut estates = Vec::new();
        for entry in fs::read_dir(&dir).into_iter().flatten().flatten() {
            match Port::named(&entry.file_name()).zip(Estate::find(&fd_store, &entry.path())) {
                Some(found) => estates.push(found),
                None => remove(&entry.path()),
            }
        }
        let wanted: HashSet<_> = estates.iter().flat_map(|(_, found)| &found.names).collect();
        for name in fd_store.names() {
            if name.starts_with(estate::PREFIX) && !wanted.contains(&name) {
                fd_store.release(&name);
            }
        }
        Self {
            dir,
            fd_store,
            estates,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.estates.is_empty()
    }

    /// `open` makes a snapshot of a manifest. No request is read until all its tenant's views are
    /// back. This call blocks.
    pub(crate) fn serve<S: BlockSource + 'static>(
        self,
        open: impl Fn(&TenantId, &[u8]) -> Result<Snapshot<S>, awc_snapshot::Error>,
    ) -> Lowers<S> {
        let lowers = Lowers::new(self.dir, self.fd_store);
        let mut served = Vec::new();
        for (port, estate) in self.estates {
            let tenant = &port.tenant;
            let (views, path) = (Arc::new(Views::default()), lowers.path_of(&port));
            let mut attached = BTreeMap::new();
            for (number, entry) in estate.entries() {
                let listed = estate.adopt(number);
                let snapshot = open(tenant, &entry.manifest).map_err(|error| error.to_string());
                let view = snapshot.and_then(|snapshot| {
                    (views.attach(snapshot.into(), entry.owner)).map_err(|error| error.to_string())
                });
                match view {
                    Ok(view) => {
                        let key = (tenant.clone(), entry.workspace);
                        attached.insert(key, Attachment::new(&path, view, listed));
                    }
                    Err(problem) => {
                        let workspace = entry.workspace;
                        tracing::error!(%tenant, ?workspace, ?problem, "its snapshot is not served");
                    }
                }
            }
            let mut state = lowers.state.lock();
            match state.connect(&port, estate, views) {
                Ok(()) => {
                    tracing::info!(%tenant, workspaces = attached.len(), "its mounts carry on");
                    state.inherited.append(&mut attached);
                    served.push(path);
                }
                Err(error) => {
                    tracing::error!(%tenant, %error, "cannot go on serving its mounts");
                    remove(&path);
                }
            }
        }
        // An older daemon may have left this undone. Readers are being served meanwhile.
        for mount_point in served {
            top::decline_optional_requests(&mount_point);
        }
        lowers
    }
}

impl<S> Lowers<S> {
    /// The attachments that an earlier daemon had made, by tenant and workspace. They are the
    /// caller's from now on.
    pub(crate) fn inherited(&self) -> BTreeMap<(TenantId, String), Attachment> {
        std::mem::take(&mut self.state.lock().inherited)
    }
}
