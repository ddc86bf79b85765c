//! Stops the tenant that is filling a disk. `docs/containment.md` says what that promises.
//!
//! ```text
//! monitor ──readings──► warden ──► policy ──► cgroups ──► freezer ◄── checkpoints
//! probes ──growth────►    │ ▲
//! API ──orders, asks─►    ▼ └── scans, each on a thread; project quotas, on another
//!                       report ──► API, metrics
//! ```
//!
//! The warden's thread touches no watched filesystem and no database, so it acts on a disk that is
//! full or hung. It deletes nothing.

mod announce;
mod asks;
mod cgroups;
mod freezer;
mod hold;
mod policy;
mod projects;
mod report;
mod settings;
mod survey;
mod uppers;
mod volume;
mod ward;
mod warden;

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use tokio::sync::{oneshot, watch};

pub(crate) use self::{
    announce::describe_metrics,
    freezer::Freezer,
    hold::{Hold, Reason},
    policy::PROMISED_FOR,
    policy::{Both, Resource},
    report::{Report, Standing},
    settings::{Bound, Entry, Limits, Settings},
    volume::Reading,
};
use self::{
    asks::Ask,
    projects::{Projects, Quota},
    warden::{Message, Warden},
};
use crate::{disks::observe::Observer, history::Recorder, live::Live, tenant::TenantId};
use awc_sys::{
    block::DeviceNumber,
    process::{monotonic, spawn_urgent, spawn_vital},
};

pub(crate) struct Wiring {
    pub settings: Live<Settings>,
    pub state_dir: PathBuf,
    pub cgroup_parent: PathBuf,
    pub relax_after: Duration,
    pub observer: Option<Arc<Observer>>,
    pub recorder: Recorder,
    /// Asks for a reading of a volume, soon.
    pub read_again: Box<dyn Fn(DeviceNumber) + Send>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(
        "{0} has no workspace and no `[[tenants]]` entry; check the name, or add an entry with its cgroups and `freeze = true`"
    )]
    Unknown(TenantId),
    #[error("nothing can be frozen: {0}")]
    NoCgroups(String),
    #[error(
        "some of the tenant's cgroups could not be frozen; awcd keeps trying, and its log says why"
    )]
    Incomplete,
}

/// Clones share the warden.
#[derive(Clone)]
pub(crate) struct Containment {
    pub freezer: Arc<Freezer>,
    warden: mpsc::Sender<Message>,
    report: watch::Receiver<Arc<Report>>,
    projects: Arc<Projects>,
    settings: Live<Settings>,
}

impl Containment {
    /// Waits for no disk.
    pub(crate) fn start(wiring: Wiring) -> io::Result<Self> {
        let (warden, inbox) = mpsc::channel();
        let (publish, report) = watch::channel(Arc::default());
        let (quotas, orders) = mpsc::channel::<(TenantId, Quota)>();
        let containment = Self {
            freezer: Arc::default(),
            warden,
            report,
            projects: Arc::new(Projects::new(wiring.state_dir.clone())),
            settings: wiring.settings.clone(),
        };
        let projects = containment.projects.clone();
        spawn_vital("quotas", move || {
            projects.look();
            for (tenant, quota) in orders {
                if let Err(error) = projects.set(&tenant, quota) {
                    tracing::error!(%tenant, %error, "cannot set its project quota");
                }
            }
        })?;
        let handle = containment.clone();
        spawn_urgent("warden", move || {
            Warden::new(wiring, handle, quotas, publish).run(&inbox)
        })?;
        Ok(containment)
    }

    pub(crate) fn report(&self) -> Arc<Report> {
        self.report.borrow().clone()
    }

    /// The report, once it has the freezes that an earlier daemon left.
    pub(crate) async fn recovered(&self) -> Arc<Report> {
        drop(
            self.report
                .clone()
                .wait_for(|report| report.is_recovered)
                .await,
        );
        self.report()
    }

    pub(crate) fn watching(&self, volumes: Vec<DeviceNumber>) {
        self.tell(Message::Watching(volumes));
    }

    pub(crate) fn note_reading(&self, reading: Reading) {
        self.tell(Message::Reading(reading));
    }

    pub(crate) fn settings_changed(&self) {
        self.tell(Message::Reloaded);
    }

    /// Counts a workspace's upper as the tenant's. `new_home` is its directory, if it has never been
    /// mounted. It blocks while the disk hangs.
    pub(crate) fn enlist(&self, tenant: &TenantId, new_home: Option<&Path>) {
        if self.projects.look()
            && let Some(home) = new_home
        {
            let quota = Quota::of(tenant, &self.settings.get(), false);
            let adopted = self.projects.adopt(tenant, home);
            if let Err(error) = adopted.and_then(|()| self.projects.set(tenant, quota)) {
                tracing::error!(%tenant, %error, "cannot put an upper under its project quota, so it is only measured");
            }
        }
        self.tell(Message::Uppers(tenant.clone(), 1));
    }

    pub(crate) fn delist(&self, tenant: &TenantId) {
        self.tell(Message::Uppers(tenant.clone(), -1));
    }

    /// The daemon has made this cgroup for one of the tenant's commands.
    pub(crate) fn joined(&self, tenant: &TenantId, cgroup: PathBuf) {
        self.tell(Message::Joined(tenant.clone(), cgroup));
    }

    /// Freezes the tenant, or lifts all of its holds.
    pub(crate) async fn order(&self, tenant: TenantId, is_frozen: bool) -> Result<Standing, Error> {
        let (reply, done) = oneshot::channel();
        self.tell(Message::Order(tenant, is_frozen, reply));
        done.await.expect("the warden answers every order")
    }

    /// Whether the tenant may take `bytes` at once, which are then kept for it. Zero asks whether it
    /// may run at all. `volume` is an `st_dev`, or `None` for its workspaces. A refusal waits for
    /// fresh figures, and so for the disk.
    pub(crate) async fn ask(
        &self,
        tenant: TenantId,
        volume: Option<u64>,
        bytes: u64,
    ) -> Result<(), Reason> {
        let (reply, verdict) = oneshot::channel();
        let at = monotonic();
        self.tell(Message::Ask(Ask {
            tenant,
            volume,
            bytes,
            at,
            reply,
        }));
        verdict
            .await
            .expect("the warden keeps an ask until it is answered or abandoned")
    }

    fn tell(&self, message: Message) {
        // The warden's thread never ends.
        let _ = self.warden.send(message);
    }
}
