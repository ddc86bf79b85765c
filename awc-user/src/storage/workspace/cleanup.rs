//! Takes a deleted upper's lease and pins out of the store.
//!
//! Each clean-up is noted in a file before the deletion, so it outlasts a crash or an outage. It
//! runs as a task of its own with no time limit, so a slow store delays it and nothing else.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{OnceCell, Semaphore},
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    Error, Workspace, Workspaces,
    cleanup_note::CleanupNote,
    tenure::{Notary, PATIENCE},
};
use crate::{
    storage::store::{Lease, LeaseError, Name, StoreError},
    tenant::TenantId,
};

const AT_ONCE: usize = 16;
const RETRY: Duration = Duration::from_secs(5);

/// What becomes of a workspace whose upper here is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Ends,
    /// It can be resumed from its head.
    Stays,
}

pub(super) struct Cleanup {
    tenant: TenantId,
    note: CleanupNote,
    pub file: PathBuf,
    /// Kept between attempts, because it knows which steps are done and what cannot be in flight.
    lease: OnceCell<Arc<Lease>>,
}

pub(super) struct Cleanups {
    notary: Notary,
    runtime: Handle,
    pending: Mutex<Vec<Arc<Cleanup>>>,
    running: Semaphore,
}

impl Cleanups {
    pub(super) fn new(notary: Notary) -> Arc<Self> {
        Arc::new(Self {
            notary,
            runtime: Handle::current(),
            pending: Mutex::default(),
            running: Semaphore::new(AT_ONCE),
        })
    }

    pub(super) fn start(self: &Arc<Self>, cleanup: Arc<Cleanup>) -> JoinHandle<()> {
        self.pending.lock().push(cleanup.clone());
        self.runtime.spawn(self.clone().repeat_until_done(cleanup))
    }

    async fn repeat_until_done(self: Arc<Self>, cleanup: Arc<Cleanup>) {
        loop {
            let permit = self.running.acquire().await;
            match self.attempt(&cleanup).await {
                Ok(()) => return,
                Err(error) => tracing::debug!("a clean-up in the store will be retried: {error}"),
            }
            drop(permit);
            sleep(RETRY).await;
        }
    }

    async fn attempt(&self, cleanup: &Arc<Cleanup>) -> Result<(), StoreError> {
        let Cleanup { tenant, note, .. } = &**cleanup;
        let open = || async {
            let lease = self.notary.open(tenant, &note.name, note.token, note.base);
            let lease = lease.await?.found();
            Ok::<_, StoreError>(Arc::new(match note.store {
                Some(_) => lease.made_in(note.store),
                // With no identity, another store looks the same as one where this is done.
                None => lease,
            }))
        };
        let lease = cleanup.lease.get_or_try_init(open).await?;
        match lease.leave(note.fate == Fate::Ends).await {
            // If the file stays, the next start repeats the clean-up, which does no harm.
            Ok(()) => drop(fs::remove_file(&cleanup.file)),
            // The file stays for a daemon that is started on the upper's own store.
            Err(StoreError::Lease(LeaseError::OtherStore { .. })) => {}
            Err(error) => return Err(error),
        }
        (self.pending.lock()).retain(|other| !Arc::ptr_eq(other, cleanup));
        Ok(())
    }
}

impl Workspaces {
    /// Deletes the workspace's directory, and only then lets go of its pins.
    pub(super) fn delete_home(&self, workspace: &Workspace, fate: Fate) -> Result<(), Error> {
        let Ok(record) = &workspace.record else {
            return Ok(workspace.home.delete()?);
        };
        let note = CleanupNote {
            fate,
            store: record.store,
            token: record.token(),
            base: record.snapshot(),
            name: workspace.name.clone(),
        };
        let cleanup = self.cleanup(&workspace.tenant, note, workspace.tenure.opened());
        let noted = File::create(&cleanup.file);
        workspace.home.delete()?;
        // A filesystem with no room even for that may have some now.
        if let Err(error) = noted.or_else(|_| File::create(&cleanup.file)) {
            tracing::warn!(%error, "a restart now would leave a deleted upper's pin in the store");
        }
        // What is not done in a moment goes on in the background.
        let task = self.cleanups.start(cleanup);
        drop(
            self.runtime
                .block_on(async { timeout(PATIENCE, task).await }),
        );
        Ok(())
    }

    /// Once the table has been read. A note whose upper is still there is from a deletion that
    /// never began.
    pub(super) fn resume_cleanups(&self) -> io::Result<()> {
        for (tenant, note) in self.layout.files::<CleanupNote>()? {
            let namesake = self.find(&tenant, &note.name).ok();
            let namesake = namesake.filter(|found| !found.home.is_condemned());
            let cleanup = self.cleanup(&tenant, note, None);
            match namesake.as_ref().map(|found| &found.record) {
                Some(Ok(record)) if record.token() == cleanup.note.token => {
                    drop(fs::remove_file(&cleanup.file))
                }
                Some(Err(_)) => {}
                _ => drop(self.cleanups.start(cleanup)),
            }
        }
        Ok(())
    }

    /// So that an earlier upper here does not keep a new one from its lease.
    pub(super) fn finish_cleanups_of(
        &self,
        tenant: &TenantId,
        name: &Name,
    ) -> Result<(), StoreError> {
        let mut pending = self.cleanups.pending.lock().clone();
        pending.retain(|cleanup| cleanup.tenant == *tenant && cleanup.note.name == *name);
        (pending.iter()).try_for_each(|one| self.runtime.block_on(self.cleanups.attempt(one)))
    }

    pub(super) fn cleanup(
        &self,
        tenant: &TenantId,
        note: CleanupNote,
        lease: Option<Arc<Lease>>,
    ) -> Arc<Cleanup> {
        Arc::new(Cleanup {
            tenant: tenant.clone(),
            file: self.layout.homes(tenant).join(note.to_string()),
            note,
            lease: OnceCell::new_with(lease),
        })
    }
}
