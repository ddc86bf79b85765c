//! The steps of a new upper that come before its record: finding, pinning and opening its base.
//!
//! Each column is one round trip to the store, and the last is [`super::create`]'s:
//!
//! ```text
//! snapshot's name ─► pin ──────► removal mark, test of conditional writes ─► lease record
//! store's identity   manifest ─► outcome, root page ───────────────────────► more metadata
//! lease record 1 ──► hint ─────► newest lease record (both only if record 1 exists)
//! ```
//!
//! The record holds the manifest, so the pin is written before the record. A durable clean-up note
//! owns the pin and the lease until the record does, so no crash leaves either without an owner.

use std::{
    fs::{self, File},
    io,
    sync::Arc,
};

use awc_snapshot::{Snapshot, SnapshotId};
use bytes::Bytes;
use futures_util::future::{BoxFuture, join, ok};
use tokio::task::{JoinHandle, JoinSet};

use super::{
    Cleanup, CleanupNote, DeleteScope, Error, MountRequest, WorkspaceDir, WorkspaceId, Workspaces,
    directory::sync, record::seconds_now, runtimes::Runtimes,
};
use crate::{
    storage::{
        repository::{Blocks, Repository},
        store::{BaseOrigin, Lease, LeaseError, LeaseRecord, StoreError, StoreId},
    },
    tenant::TenantId,
};

/// What a new upper is made on.
#[derive(Clone, Copy)]
pub(super) enum Base<'a> {
    /// A snapshot's name or id, for a new workspace.
    Snapshot(&'a str),
    /// The workspace's head, with the newest lease record, which has just been read and names it.
    Head(SnapshotId, &'a LeaseRecord),
}

impl Base<'_> {
    pub(super) fn origin(self) -> BaseOrigin {
        match self {
            Self::Snapshot(_) => BaseOrigin::Snapshot,
            Self::Head(..) => BaseOrigin::Head,
        }
    }

    /// What goes if the upper's first mount fails.
    pub(super) fn failure_scope(self) -> DeleteScope {
        match self {
            Self::Snapshot(_) => DeleteScope::Workspace,
            Self::Head(..) => DeleteScope::UpperOnly,
        }
    }
}

/// An upper that has an empty directory and perhaps a pin, but is not in the table. After
/// [`PendingPin::wait`], it must be given a record and then [`Self::drop_note`], or be passed to
/// [`Workspaces::abandon`].
pub(super) struct NewUpper {
    pub dir: WorkspaceDir,
    pub id: WorkspaceId,
    pub created_at: u64,
    pub store: Option<StoreId>,
    pub lease: Arc<Lease>,
    cleanup: Arc<Cleanup>,
}

impl NewUpper {
    /// Call this once the record is durable. A note that stayed could end the workspace later.
    pub(super) fn drop_note(&self) -> io::Result<()> {
        fs::remove_file(&self.cleanup.file)
    }
}

/// The requests that pin a new upper's base, and find its name's newest lease record.
#[must_use = "the pin could be written after the upper has been abandoned"]
pub(super) struct PendingPin(JoinHandle<Result<(), Error>>);

impl PendingPin {
    /// Succeeds once the pin counts. Only the lease record is then left to write.
    pub(super) fn wait(self, runtimes: &Runtimes) -> Result<(), Error> {
        runtimes.block_on(self.0).map_err(io::Error::from)?
    }
}

/// A snapshot's id, and its manifest if that has been read already.
type Found = (SnapshotId, Option<Bytes>);

impl Workspaces {
    /// Reserves the workspace's directory, starts to pin the base, and returns once the base is open.
    /// A failure leaves nothing.
    pub(super) fn begin_upper(
        &self,
        request: &MountRequest,
        base: Base<'_>,
        is_rootfs: bool,
        takes_lease: bool,
    ) -> Result<(NewUpper, Snapshot<Blocks>, PendingPin), Error> {
        let (tenant, name, runtimes) = (&request.tenant, &request.name, &self.runtimes);
        let store = runtimes.block_on(self.repository.tenant_store(tenant))?;
        // This task is spawned first, so that its requests are sent first. Every later step waits for it.
        let (finding, own_store) = (self.find_base(tenant, base), store.clone());
        let finding = (runtimes.main).spawn(async move { own_store.with_identity(finding).await });
        let look_up = (takes_lease && base.origin() == BaseOrigin::Snapshot).then(|| {
            let chain = store.chain(name);
            (runtimes.main).spawn(async move { chain.newest_if_used().await })
        });
        let (found, identity) = runtimes.block_on(finding).map_err(io::Error::from)??;

        let (id, created_at) = (WorkspaceId::new()?, seconds_now());
        let note = CleanupNote {
            scope: base.failure_scope(),
            is_local: false,
            store: identity,
            token: id.token(created_at, is_rootfs),
            base: found.0,
            name: name.clone(),
        };
        let lease = self.leases.open(tenant, name, note.token, note.base);
        let lease = Arc::new(runtimes.block_on(lease)?);
        // The base is opened while the note is made durable, which only the pin must wait for.
        let opening = open_base(
            self.repository.clone(),
            tenant.clone(),
            lease.clone(),
            found,
            base.origin(),
        );
        // A set cancels its task when it is dropped, as after a failure below.
        let mut task = JoinSet::new();
        task.spawn_on(opening, &runtimes.main);
        let upper = NewUpper {
            dir: self.reserve_dir(request)?,
            id,
            created_at,
            store: identity,
            cleanup: self.cleanups.prepare(tenant, note, Some(lease.clone())),
            lease,
        };
        let noted = File::create(&upper.cleanup.file);
        if let Err(error) = noted.and_then(|_| sync(&self.layout.tenant_dir(tenant))) {
            upper.dir.abandon();
            // If the note stays, the next start finds nothing to clean up.
            drop(upper.drop_note());
            return Err(error.into());
        }

        let (lease, name) = (upper.lease.clone(), name.clone());
        let newest_of_head = match base {
            Base::Head(_, newest) => Some(*newest),
            Base::Snapshot(_) => None,
        };
        let origin = base.origin();
        let pin = PendingPin(runtimes.main.spawn(async move {
            if newest_of_head.is_some() {
                lease.assume_newest(newest_of_head).await;
            }
            lease.pin_first(origin, takes_lease).await?;
            if let Some(look_up) = look_up {
                let newest = look_up.await.map_err(io::Error::from)??;
                lease.assume_newest(newest).await;
                if newest.is_some_and(|newest| newest.head().is_some()) {
                    return Err(StoreError::from(LeaseError::Exists(name)).into());
                }
            }
            Ok(())
        }));
        let opened = (runtimes.block_on(task.join_next())).expect("the set has one task");
        match opened.unwrap_or_else(|panic| Err(io::Error::from(panic).into())) {
            Ok(snapshot) => Ok((upper, snapshot, pin)),
            Err(error) => {
                drop(pin.wait(runtimes));
                self.abandon(upper);
                Err(error)
            }
        }
    }

    /// Deletes the directory, and then the lease and the pin. No call of the lease may be running.
    pub(super) fn abandon(&self, upper: NewUpper) {
        // A directory that cannot be deleted was never mounted, so its first mount would pin again.
        upper.dir.abandon();
        self.cleanups.start_and_wait_briefly(upper.cleanup);
    }

    fn find_base(
        &self,
        tenant: &TenantId,
        base: Base<'_>,
    ) -> BoxFuture<'static, Result<Found, awc_snapshot::Error>> {
        match base {
            Base::Head(head, _) => Box::pin(ok((head, None))),
            Base::Snapshot(typed) => {
                let repository = self.repository.clone();
                Box::pin(find_snapshot(repository, tenant.clone(), typed.into()))
            }
        }
    }
}

/// An id that a user typed is pinned only once its manifest has been found, because gc takes a
/// pinned snapshot with no manifest for a loss.
async fn find_snapshot(
    repository: Arc<Repository>,
    tenant: TenantId,
    typed: String,
) -> Result<Found, awc_snapshot::Error> {
    Ok(match typed.parse() {
        Ok(id) => (id, Some(repository.read_manifest(&tenant, id).await?)),
        Err(_) => (repository.resolve(&tenant, &typed).await?, None),
    })
}

/// Writes nothing to the store, so it is safe to cancel.
async fn open_base(
    repository: Arc<Repository>,
    tenant: TenantId,
    lease: Arc<Lease>,
    (id, manifest): Found,
    origin: BaseOrigin,
) -> Result<Snapshot<Blocks>, Error> {
    let manifest = match manifest {
        Some(manifest) => manifest,
        None => repository.read_manifest(&tenant, id).await?,
    };
    let snapshot = repository.reopen(&tenant, &manifest).await?;
    let check_published = async {
        match origin {
            BaseOrigin::Snapshot => lease.check_published(&manifest).await,
            BaseOrigin::Head => Ok(()),
        }
    };
    let (fetched, published) = join(Blocks::fetch_metadata_ahead(&snapshot), check_published).await;
    fetched?;
    published?;
    Ok(snapshot)
}
