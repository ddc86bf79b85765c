//! Making a workspace and mounting it. Its record is durable before anybody can write in it.

use std::{
    io::{self, ErrorKind},
    os::fd::AsFd,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use futures_util::future::{join, try_join};
use nix::unistd::{Uid, User};
use parking_lot::Mutex;

use super::{
    Error, Offer, State, Summary, Workspace, Workspaces,
    cleanup::Fate,
    home::Base,
    place::Place,
    record::{Intent, Record},
    spare_links,
    tenure::Tenure,
};
use crate::{
    disks::observe::user_tenant,
    storage::{
        lower::Owner,
        repository::Blocks,
        store::{Name, Origin},
    },
    tenant::TenantId,
};
use awc_snapshot::{NodeId, Snapshot};
use awc_sys::{
    apart::with_own_descriptors,
    mounts::MountTable,
    overlay::{self, Failure, Layers, Overlay},
    peer::Peer,
};

pub(crate) struct Request {
    pub tenant: TenantId,
    pub name: Name,
    pub peer: Peer,
    pub at: Option<Offer>,
    pub read_only: bool,
}

impl Workspaces {
    /// A new workspace on `snapshot`, a name or an id.
    pub(crate) fn create(&self, snapshot: &str, request: &Request) -> Result<Summary, Error> {
        self.make(snapshot, Origin::Snapshot, request)
    }

    /// A new upper. Its record comes first, so that no crash leaves a pin that nobody knows of.
    pub(super) fn make(
        &self,
        snapshot: &str,
        origin: Origin,
        request: &Request,
    ) -> Result<Summary, Error> {
        let Request { tenant, name, .. } = request;
        if !Uid::effective().is_root() {
            return Err(Error::Unavailable("awcd needs root to mount".into()));
        }
        if self.find(tenant, name).is_ok() {
            return Err(Error::Exists(name.clone()));
        }
        let owner = self.owner(tenant, &request.peer)?;
        let place = self.place(request, owner.uid)?;
        self.check_reserve(request)?;
        let (counted, slot) = (self.quotas.workspace(tenant)?, self.quotas.mount(tenant)?);
        // A daemon's first lease waits for this test, and reports its failure.
        let test_store = async {
            if let (false, Ok(store)) = (
                request.read_only,
                self.repository.tenant_store(tenant).await,
            ) {
                drop(store.retrying_for(Duration::ZERO).check_conditions().await);
            }
        };
        let opening = join(self.open_base(tenant, snapshot), test_store);
        let (snapshot, base) = self.runtime.block_on(opening).0?;

        self.finish_cleanups_of(tenant, name)?;
        self.layout.make_room_for(tenant)?;
        let home = self.layout.home(tenant, name);
        let record = (home.create(&base, owner)).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::Exists(name.clone()),
            _ => error.into(),
        })?;
        let workspace = Arc::new(Workspace {
            tenant: tenant.clone(),
            name: name.clone(),
            home,
            record: Ok(record),
            tenure: Tenure::default(),
            turn: Mutex::new(()),
            door: Mutex::new(false),
            state: Mutex::new(State {
                counted: Some(counted),
                slot: Some(slot),
                is_idle: true,
                ..State::default()
            }),
        });
        let _turn = workspace.take_turn()?;
        self.add(&workspace);
        let claim = || {
            let lease = self.lease(&workspace)?;
            self.runtime.block_on(async {
                lease.pin(origin).await?;
                match origin {
                    _ if request.read_only => Ok(()),
                    Origin::Snapshot => lease.start().await.map(drop),
                    Origin::Head => lease.take().await.map(drop),
                }
            })?;
            self.begin(&workspace, snapshot, place, request.read_only)
        };
        let fate = match origin {
            Origin::Snapshot => Fate::Ends,
            Origin::Head => Fate::Stays,
        };
        claim().inspect_err(|_| drop(self.delete(&workspace, false, fate)))
    }

    /// Records the intent and carries it out, or leaves neither it nor the slot behind.
    pub(super) fn begin(
        &self,
        workspace: &Arc<Workspace>,
        snapshot: Snapshot<Blocks>,
        place: Option<Place>,
        read_only: bool,
    ) -> Result<Summary, Error> {
        let at = place.as_ref().map(|place| place.spot.clone());
        let intent = Intent { read_only, at };
        let mounted = (workspace.home.set_intent(Some(&intent)))
            .map_err(Error::from)
            .and_then(|()| self.raise(workspace, snapshot, place.as_ref(), read_only));
        if let Err(error) = mounted {
            workspace.state.lock().slot = None;
            self.let_go(workspace);
            workspace.home.set_intent(None)?;
            return Err(error);
        }
        workspace.state.lock().intent = Some(intent);
        if !read_only {
            self.hold(workspace, self.settings.leasing.renew_interval);
        }
        tracing::info!(tenant = %workspace.tenant, workspace = %workspace.name, "mounted");
        Ok(self.summarise(workspace, &MountTable::read()?))
    }

    /// Mounts the overlay. The kernel refuses if the upper has one already.
    pub(super) fn raise(
        &self,
        workspace: &Workspace,
        snapshot: Snapshot<Blocks>,
        place: Option<&Place>,
        read_only: bool,
    ) -> Result<(), Error> {
        if self.is_stopping.load(SeqCst) {
            return Err(Error::Unavailable("awcd is stopping".into()));
        }
        let (tenant, home, record) = (&workspace.tenant, &workspace.home, workspace.record()?);
        let (name, learning) = (workspace.name.to_string(), self.repository.learn(&snapshot));
        let lower = (self.lowers).attach(tenant, &name, Arc::new(snapshot), record.owner())?;
        self.runtime.spawn(learning);
        let source = record.id.source();
        workspace.state.lock().is_idle = false;
        with_own_descriptors(|| {
            let (upper, work, had_index) = (home.upper()?, home.work()?, home.has_index());
            let layers = Layers {
                lower: lower.path(),
                upper: upper.as_fd(),
                work: work.as_fd(),
            };
            spare_links::add(home, &workspace.name)?;
            let overlay = Overlay::new(&source, &layers, read_only);
            let overlay = overlay.map_err(|failure| match failure {
                Failure::Lower(error) => Error::Base(error),
                Failure::Mount(error) => match error.kind() {
                    ErrorKind::ResourceBusy => Error::Lingering(workspace.name.clone()),
                    // What the lower answers for a changed hard link that it cannot look up.
                    ErrorKind::OutOfMemory => Error::Base(error),
                    _ => Error::Overlay(error),
                },
            })?;
            spare_links::remove(home)?;
            // Short of space, the kernel drops options. Without the index, a write would split a
            // hard link from its other names.
            let degraded = || Error::Overlay(io::Error::other("its work directory is unusable"));
            if !read_only && (overlay.is_read_only()? || !home.has_index()) {
                return Err(degraded());
            }
            match place {
                Some(place) => place.attach(&overlay, &source)?,
                None => {
                    let users = self.users(tenant, record);
                    let point = self.layout.open_mount_point(tenant, record.id, &users)?;
                    overlay.attach(point).map_err(Error::Overlay)?;
                }
            }
            if !read_only && had_index && !matches!(overlay::uses_index(&source), Ok(true)) {
                overlay.withdraw()?;
                return Err(degraded());
            }
            Ok(())
        })??;
        let mut state = workspace.state.lock();
        (state.lower, state.inherited, state.problem) = (Some(lower), None, None);
        Ok(())
    }

    pub(super) fn reopen(&self, workspace: &Workspace) -> Result<Snapshot<Blocks>, Error> {
        let manifest = &workspace.record()?.manifest;
        Ok((self.runtime).block_on(self.repository.reopen(&workspace.tenant, manifest))?)
    }

    async fn open_base(
        &self,
        tenant: &TenantId,
        name_or_id: &str,
    ) -> Result<(Snapshot<Blocks>, Base), awc_snapshot::Error> {
        let store = self.repository.tenant_store(tenant).await?;
        let (snapshot, identity) = try_join(self.repository.open(tenant, name_or_id), async {
            Ok(store.clone().without_retries().identity().await)
        })
        .await?;
        let identity = match identity {
            Ok(None) => store.create_identity().await,
            Err(error) if error.is_transient() => store.identity().await,
            identity => identity,
        };
        // The upper's pin and its base still tell its store from another.
        let identity = identity.unwrap_or_else(|error| {
            tracing::warn!("cannot read or create the store's identity: {error}");
            None
        });
        Blocks::fetch_metadata_ahead(&snapshot).await?;
        let base = Base {
            manifest: snapshot.manifest().encode(),
            store: identity,
            root: snapshot.node(NodeId::ROOT).await?.attributes,
            root_xattrs: snapshot.xattrs(NodeId::ROOT).await?,
        };
        Ok((snapshot, base))
    }

    pub(super) fn place(&self, request: &Request, owner: u32) -> Result<Option<Place>, Error> {
        let accept = |offer| Place::offered(offer, &request.peer, owner, &self.layout.state_dir);
        request.at.map(accept).transpose()
    }

    pub(super) fn check_reserve(&self, request: &Request) -> Result<(), Error> {
        if !request.read_only {
            self.repository.state_reserve().check()?;
        }
        Ok(())
    }

    /// Whose files a new workspace shows: the caller's, or for the operator the tenant's user's.
    fn owner(&self, tenant: &TenantId, peer: &Peer) -> io::Result<Owner> {
        let uid = match self.settings.entry(tenant) {
            _ if peer.uid != 0 => None,
            Some(entry) => entry.uids.first().copied(),
            None if tenant.as_str() == awc_protocol::OPERATOR => None,
            None => match User::from_name(tenant.as_str())? {
                Some(user) => Some(user.uid.as_raw()),
                None => (tenant.as_str().rsplit('-').next())
                    .and_then(|uid| uid.parse().ok())
                    .filter(|&uid| user_tenant(uid) == tenant.as_str()),
            },
        };
        let Some(uid) = uid else {
            let (uid, gid) = (peer.uid, peer.gid);
            return Ok(Owner { uid, gid });
        };
        let gid = User::from_uid(Uid::from_raw(uid))?.map_or(uid, |user| user.gid.as_raw());
        Ok(Owner { uid, gid })
    }

    /// Who may reach the tenant's mount points.
    fn users(&self, tenant: &TenantId, record: &Record) -> Vec<u32> {
        let entry = self.settings.entry(tenant);
        entry.map_or_else(|| vec![record.uid], |entry| entry.uids)
    }
}
