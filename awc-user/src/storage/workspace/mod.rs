//! Workspaces: an overlay of a local upper on a snapshot. `docs/workspaces.md` says what they
//! promise, and `layout` where they are kept.
//!
//! The directories are the truth, and the table here is read from them at each start. Nothing
//! depends on the state database. Every operation blocks, takes the workspace's turn, and runs to
//! its end, so none is ever left half done by a client that leaves.

mod cgroups;
mod checkpoint;
mod cleanup;
mod cleanup_note;
mod error;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod home;
mod janitor;
mod layout;
mod listing;
mod mount;
mod place;
mod quotas;
mod record;
mod recovery;
mod resume;
mod run;
mod settings;
mod snapshot_pin;
mod spare_links;
mod tenure;
mod unmount;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{runtime::Handle, sync::Notify};

use self::{
    cgroups::Cgroups,
    cleanup::Cleanups,
    home::Home,
    layout::Layout,
    quotas::{Claim, Quotas},
    record::{Intent, Record},
    tenure::{Notary, Tenure},
};
pub(crate) use self::{
    checkpoint::{Checkpointing, Order, Receipt},
    error::Error,
    listing::{Condition, Summary},
    mount::Request,
    place::Offer,
    recovery::{Service, Wiring},
    settings::{Allowance, Count, Entry, Leasing, Settings},
    tenure::Standing,
};
use crate::{
    disks::{containment::Containment, observe::Observer},
    storage::{
        lower::{Attachment, Lowers},
        repository::{Blocks, Repository},
        store::Name,
    },
    tenant::TenantId,
};
use awc_snapshot::PackIndex;

/// How long an operation waits for the one before it, which may be waiting for the store.
const TURN_WAIT: Duration = Duration::from_secs(20);

pub(crate) struct Workspaces {
    settings: Settings,
    layout: Layout,
    repository: Arc<Repository>,
    lowers: Arc<Lowers<Blocks>>,
    quotas: Arc<Quotas>,
    observer: Option<Arc<Observer>>,
    /// Empty until cgroup v2 has been found.
    cgroups: Mutex<Option<Arc<Cgroups>>>,
    runtime: Handle,
    table: Mutex<BTreeMap<(TenantId, Name), Arc<Workspace>>>,
    containment: Containment,
    notary: Notary,
    cleanups: Arc<Cleanups>,
    pack_index: PackIndex,
    /// Wakes the janitor.
    chores: Notify,
    is_stopping: AtomicBool,
}

struct Workspace {
    tenant: TenantId,
    name: Name,
    home: Home,
    /// Or what is wrong with it.
    record: Result<Record, String>,
    tenure: Tenure,
    turn: Mutex<()>,
    /// True while a checkpoint has the turn. Holding it then is enough to let a command in.
    door: Mutex<bool>,
    /// Changed only during a turn, and never locked for long.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once it has been deleted.
    counted: Option<Claim>,
    intent: Option<Intent>,
    /// Held from before an overlay is made until that is known to have ended.
    slot: Option<Claim>,
    /// Set while there may be an overlay that this daemon made or has taken over.
    lower: Option<Attachment>,
    /// While it awaits recovery: for an earlier daemon's overlay, which may be in use out of sight.
    inherited: Option<Attachment>,
    /// Whether it is known that no overlay has the upper.
    is_idle: bool,
    /// Why it is not mounted as intended.
    problem: Option<String>,
}

impl Workspaces {
    fn find(&self, tenant: &TenantId, name: &Name) -> Result<Arc<Workspace>, Error> {
        let key = (tenant.clone(), name.clone());
        let found = self.table.lock().get(&key).cloned();
        found.ok_or_else(|| Error::Missing(name.clone()))
    }

    fn all(&self) -> Vec<Arc<Workspace>> {
        self.table.lock().values().cloned().collect()
    }

    fn add(&self, workspace: &Arc<Workspace>) {
        let key = (workspace.tenant.clone(), workspace.name.clone());
        self.table.lock().insert(key, workspace.clone());
        let new_home = workspace
            .home
            .was_never_mounted()
            .then_some(&*workspace.home.0);
        self.containment.enlist(&workspace.tenant, new_home);
    }
}

impl Workspace {
    fn take_turn(&self) -> Result<MutexGuard<'_, ()>, Error> {
        let turn = self.turn.try_lock_for(TURN_WAIT);
        self.unless_deleted(turn.ok_or_else(|| Error::Occupied(self.name.clone()))?)
    }

    fn unless_deleted<T>(&self, turn: T) -> Result<T, Error> {
        match self.state.lock().counted {
            Some(_) => Ok(turn),
            None => Err(Error::Missing(self.name.clone())),
        }
    }

    fn record(&self) -> Result<&Record, Error> {
        self.record.as_ref().map_err(|problem| Error::Damaged {
            name: self.name.clone(),
            problem: problem.clone(),
        })
    }
}

impl State {
    fn awaits_recovery(&self) -> bool {
        self.intent.is_some() && self.lower.is_none()
    }
}
