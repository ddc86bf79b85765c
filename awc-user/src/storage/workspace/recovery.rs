//! The start: reading the workspaces from their directories, taking over the mounts that have
//! survived, and bringing back those that have not. It happens behind the daemon's readiness, and
//! deletes only what `rm` had begun to.

use std::{
    io::{self, ErrorKind},
    mem,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SetOnce},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Error, Settings, State, Workspace, Workspaces,
    cleanup::{Cleanups, Fate},
    layout::Layout,
    place::Place,
    quotas::Quotas,
    tenure::{Notary, Tenure},
};
use crate::{
    disks::observe::Observer,
    quota::Limit,
    storage::{
        lower::Lowers,
        repository::{Blocks, Repository},
        store::Name,
    },
    tenant::TenantId,
};
use awc_sys::mounts::MountTable;

/// How long a request waits for the table to be read, from a disk that may be hung.
const LOADING: Duration = Duration::from_secs(5);
/// What is still frozen for a checkpoint after this is thawed by the next start.
const STOPPING: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Each may hold a thread while it waits for the store.
const AT_ONCE: usize = 32;

pub(crate) struct Wiring {
    pub settings: Settings,
    pub state_dir: PathBuf,
    pub repository: Arc<Repository>,
    pub observer: Option<Arc<Observer>>,
    pub containment: crate::disks::containment::Containment,
}

/// The workspaces, once they have been read.
pub(crate) struct Service {
    quotas: Arc<Quotas>,
    loaded: Arc<SetOnce<Result<Arc<Workspaces>, String>>>,
}

impl Service {
    /// Touches nothing until there are `lowers`, and so the state directory is this daemon's.
    pub(crate) fn start(wiring: Wiring, lowers: Arc<SetOnce<Arc<Lowers<Blocks>>>>) -> Self {
        let quotas = Arc::new(Quotas::new(wiring.settings.clone()));
        let loaded = Arc::new(SetOnce::new());
        let service = Self {
            quotas: quotas.clone(),
            loaded: loaded.clone(),
        };
        tokio::spawn(async move {
            let lowers = lowers.wait().await.clone();
            let outcome = spawn_blocking(|| Workspaces::load(wiring, lowers, quotas)).await;
            let outcome = outcome.unwrap_or_else(|panic| Err(panic.into()));
            match &outcome {
                Ok(workspaces) => workspaces.finish_earlier_work(),
                Err(error) => tracing::error!("cannot read the workspaces: {error}"),
            }
            let explain = |error| format!("cannot read them ({error}); mend that and restart awcd");
            drop(loaded.set(outcome.map_err(explain)));
        });
        service
    }

    pub(crate) async fn ready(&self) -> Result<Arc<Workspaces>, Error> {
        let late =
            "the state directory, or the local store, is full or does not answer; see `awc status`";
        let loaded = timeout(LOADING, self.loaded.wait()).await.cloned();
        (loaded.unwrap_or_else(|_| Err(late.into()))).map_err(Error::Unavailable)
    }

    pub(crate) fn usage(&self, is_shown: impl Fn(&TenantId) -> bool) -> Vec<(&'static Limit, u64)> {
        self.quotas.usage(is_shown)
    }

    /// Leaves every mount as it is.
    pub(crate) async fn stop(&self) {
        if let Some(Ok(workspaces)) = self.loaded.get() {
            workspaces.is_stopping.store(true, SeqCst);
            let freezer = workspaces.containment.freezer.clone();
            drop(timeout(STOPPING, spawn_blocking(move || freezer.close())).await);
        }
    }
}

impl Workspaces {
    fn load(
        wiring: Wiring,
        lowers: Arc<Lowers<Blocks>>,
        quotas: Arc<Quotas>,
    ) -> io::Result<Arc<Self>> {
        let layout = Layout::new(&wiring.state_dir)?;
        let notary = Notary {
            repository: wiring.repository.clone(),
            settings: wiring.settings.leasing,
        };
        let workspaces = Self {
            lowers,
            layout,
            quotas,
            cleanups: Cleanups::new(notary.clone()),
            notary,
            containment: wiring.containment,
            pack_index: Default::default(),
            chores: Default::default(),
            settings: wiring.settings,
            repository: wiring.repository,
            observer: wiring.observer,
            cgroups: Mutex::default(),
            runtime: Handle::current(),
            table: Mutex::default(),
            is_stopping: false.into(),
        };
        for (tenant, name) in workspaces.layout.all()? {
            workspaces.load_one(tenant, name);
        }
        workspaces.resume_cleanups()?;
        // Commands may have outlived the last daemon.
        if workspaces.layout.was_used()
            && let Err(error) = workspaces.cgroups()
        {
            tracing::warn!("cannot look for the workspaces' cgroups: {error}");
        }
        workspaces.take_over(&MountTable::read()?);
        let workspaces = Arc::new(workspaces);
        // Dropped on the daemon's way out, they would take their views from the next daemon.
        mem::forget(workspaces.clone());
        Ok(workspaces)
    }

    /// Gives each workspace the view that is still being served for it.
    fn take_over(&self, table: &MountTable) {
        let mut inherited = self.lowers.inherited();
        for workspace in self.all() {
            let key = (workspace.tenant.clone(), workspace.name.to_string());
            let Some(lower) = inherited.remove(&key) else {
                continue;
            };
            let is_missing = (workspace.record.as_ref())
                .is_ok_and(|record| table.overlays(&record.id.source()).next().is_none());
            let state = &mut *workspace.state.lock();
            (state.slot).get_or_insert_with(|| self.quotas.found_mount(&workspace.tenant));
            match state.intent.is_some() && is_missing {
                true => state.inherited = Some(lower),
                false => state.lower = Some(lower),
            }
        }
    }

    fn load_one(&self, tenant: TenantId, name: Name) {
        let home = self.layout.home(&tenant, &name);
        let (record, intent) = match home.record() {
            Ok(record) => {
                // The file says only how to mount, so its loss must not lock the files away.
                let intent = home.intent().unwrap_or_else(|error| {
                    tracing::error!(
                        %tenant, workspace = %name,
                        "cannot read the workspace's file `mounted` ({error}); `awc mount --name` mounts it again"
                    );
                    None
                });
                (Ok(record), intent)
            }
            Err(error) => {
                let is_unwritten =
                    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof);
                // A crash before the record was whole: it was never mounted.
                if is_unwritten && home.was_never_mounted() && home.delete().is_ok() {
                    return;
                }
                if !home.is_condemned() {
                    tracing::error!(%tenant, workspace = %name, "cannot read its record: {error}");
                }
                (Err(error.to_string()), None)
            }
        };
        let state = State {
            counted: Some(self.quotas.found_workspace(&tenant)),
            slot: intent.as_ref().map(|_| self.quotas.found_mount(&tenant)),
            intent,
            ..State::default()
        };
        self.add(&Arc::new(Workspace {
            tenant,
            name,
            home,
            record,
            tenure: Tenure::found(),
            turn: Mutex::new(()),
            door: Mutex::new(false),
            state: Mutex::new(state),
        }));
    }

    fn finish_earlier_work(self: &Arc<Self>) {
        let room = Arc::new(Semaphore::new(AT_ONCE));
        for workspace in self.all() {
            let intent = workspace.state.lock().intent.clone();
            match intent {
                Some(intent) if intent.read_only => {}
                Some(_) => self.hold(&workspace, Duration::ZERO),
                None => self.let_go(&workspace),
            }
            let is_unsettled = |state: &State| state.intent.is_some() != state.lower.is_some();
            if workspace.record.is_err() || is_unsettled(&workspace.state.lock()) {
                tokio::spawn(self.clone().persevere(workspace, room.clone()));
            }
        }
        tokio::spawn(self.clone().janitor());
    }

    async fn persevere(self: Arc<Self>, workspace: Arc<Workspace>, room: Arc<Semaphore>) {
        let mut pause = FIRST_PAUSE;
        while !self.is_stopping.load(SeqCst) {
            let permit = room.acquire().await;
            let (all, one) = (self.clone(), workspace.clone());
            let error = match spawn_blocking(move || all.catch_up(&one)).await {
                Ok(Ok(()) | Err(Error::Missing(_))) | Err(_) => return,
                Ok(Err(error)) => error,
            };
            drop(permit);
            if pause == FIRST_PAUSE {
                let (tenant, name) = (&workspace.tenant, &workspace.name);
                tracing::warn!(%tenant, workspace = %name, problem = ?error.to_string(), "not back yet");
            }
            sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn catch_up(&self, workspace: &Arc<Workspace>) -> Result<(), Error> {
        let _turn = workspace.take_turn()?;
        if workspace.home.is_condemned() {
            self.delete(workspace, false, Fate::Ends)?;
        } else if workspace.state.lock().awaits_recovery() {
            self.recover(workspace)?;
        } else if workspace.record.is_ok() && workspace.state.lock().intent.is_none() {
            // It was detached, and is so still if this fails.
            drop(self.release(workspace));
        }
        Ok(())
    }

    /// Mounts it as intended, in place of any mount whose lower did not survive.
    pub(super) fn recover(&self, workspace: &Workspace) -> Result<(), Error> {
        let intent = workspace.state.lock().intent.clone().unwrap_or_default();
        let attempt = || {
            self.take_down(workspace, false)?;
            let snapshot = self.reopen(workspace)?;
            let recall = |spot| Place::recalled(spot, &self.layout.state_dir);
            let place = intent.at.as_ref().map(recall).transpose();
            let moved = (place.as_ref().err())
                .map(|error| format!("it is not where it was mounted with --at ({error})"));
            let place = place.unwrap_or_default();
            self.raise(workspace, snapshot, place.as_ref(), intent.read_only)?;
            Ok(moved)
        };
        let outcome: Result<_, Error> = attempt();
        workspace.state.lock().problem = match &outcome {
            Ok(moved) => moved.clone(),
            Err(error) => Some(error.to_string()),
        };
        outcome.map(drop)
    }
}
