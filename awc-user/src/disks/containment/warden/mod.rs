//! The thread that owns containment's state, and carries out what each ward's policy calls for.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::Duration,
};

use tokio::sync::{oneshot, watch};

use super::{
    Both, Containment, Error, Reading, Reason, Report, Settings, Standing, Wiring,
    announce::Announcer, asks::Ask, cgroups::Cgroups, projects::Quota, uppers::Terms,
    volume::Volume, ward::Ward,
};
use crate::{disks::observe::Meter, tenant::TenantId};
use awc_sys::{block::DeviceNumber, cgroup::Hierarchy, mounts::MountTable, process::monotonic};

mod readings;

/// How often freezes are checked against the kernel, and figures published, if nothing else asks.
const ROUND: Duration = Duration::from_millis(500);
/// How often a volume is read while an ask waits for a scan's turn.
const RETRY: Duration = Duration::from_millis(20);

pub(super) enum Message {
    Watching(Vec<DeviceNumber>),
    Reading(Reading),
    Reloaded,
    /// It has so many more.
    Uppers(TenantId, isize),
    Joined(TenantId, PathBuf),
    Scanned(TenantId, Option<Both<u64>>),
    Order(TenantId, bool, oneshot::Sender<Result<Standing, Error>>),
    Ask(Ask),
}

pub(super) struct Warden {
    pub settings: Arc<Settings>,
    pub handle: Containment,
    pub wards: BTreeMap<TenantId, Ward>,
    pub volumes: HashMap<DeviceNumber, Volume>,
    wiring: Wiring,
    cgroups: Result<Cgroups, String>,
    meter: Option<Meter>,
    asks: Vec<Ask>,
    announcer: Announcer,
    quotas: mpsc::Sender<(TenantId, Quota)>,
    report: watch::Sender<Arc<Report>>,
    round_at: Duration,
}

pub(super) fn terms<'a>(
    tenant: &TenantId,
    settings: &'a Settings,
    handle: &Containment,
) -> Terms<'a> {
    Terms {
        limits: settings.limits(tenant),
        has_project_quotas: handle.projects.are_enforced_for(tenant),
        dry_run: settings.dry_run,
        scan_interval: settings.scan_interval,
    }
}

impl Warden {
    pub(super) fn new(
        wiring: Wiring,
        handle: Containment,
        quotas: mpsc::Sender<(TenantId, Quota)>,
        report: watch::Sender<Arc<Report>>,
    ) -> Self {
        let mut warden = Self {
            settings: wiring.settings.get(),
            handle,
            wards: BTreeMap::new(),
            volumes: HashMap::new(),
            cgroups: Err(String::new()),
            meter: None,
            asks: Vec::new(),
            announcer: Announcer(wiring.recorder.clone()),
            wiring,
            quotas,
            report,
            round_at: Duration::ZERO,
        };
        warden.find_cgroups();
        let state_dir = resolve(&warden.wiring.state_dir);
        if let Ok(cgroups) = &warden.cgroups {
            cgroups.recover(&state_dir, |tenant, amend| {
                amend(warden.wards.entry(tenant).or_default())
            });
        }
        warden.handle.freezer.state_dir.get_or_init(|| state_dir);
        warden
    }

    pub(super) fn run(mut self, inbox: &mpsc::Receiver<Message>) -> ! {
        loop {
            if monotonic() >= self.round_at + ROUND {
                self.make_round();
            }
            let wait = match (self.asks.is_empty(), self.wards.is_empty()) {
                (false, _) => RETRY,
                (true, false) => ROUND,
                (true, true) => Duration::MAX,
            };
            match inbox.recv_timeout(wait) {
                Ok(message) => self.handle(message),
                Err(_) if self.asks.is_empty() => {}
                Err(_) => self.read_again(true),
            }
            if self.act() {
                self.publish();
            }
        }
    }

    fn find_cgroups(&mut self) {
        let open = || Hierarchy::open(&MountTable::read().map_err(|error| error.to_string())?);
        let (parent, freezer) = (
            self.wiring.cgroup_parent.clone(),
            self.handle.freezer.clone(),
        );
        self.cgroups = open().map(|hierarchy| Cgroups::new(hierarchy, parent, freezer));
        let measurable = self.wiring.observer.clone().zip(open().ok());
        self.meter = measurable
            .map(|(observer, hierarchy)| Meter::new(observer, hierarchy, self.settings.subtrees()));
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Watching(watched) => self.keep_only(&watched),
            Message::Reading(reading) => self.take_in(reading),
            Message::Reloaded => self.reload(),
            Message::Uppers(tenant, more) => {
                let ward = self.wards.entry(tenant).or_default();
                ward.uppers.count = ward.uppers.count.saturating_add_signed(more);
                (ward.uppers.is_asked_about, ward.quota) = (true, None);
                self.read_again(false);
            }
            Message::Joined(tenant, cgroup) => {
                if self.cgroups.is_err() {
                    self.find_cgroups();
                }
                let ward = self.wards.entry(tenant).or_default();
                ward.commands.push(cgroup);
                ward.is_unsettled |= ward.is_paused || !ward.holds.is_empty();
                // The probes' budget may have been set with nobody there to spend it.
                self.read_again(false);
            }
            Message::Scanned(tenant, found) => {
                if let Some(ward) = self.wards.get_mut(&tenant) {
                    ward.uppers.note_scan(found, monotonic());
                }
                self.read_again(false);
            }
            Message::Order(tenant, is_frozen, reply) => {
                drop(reply.send(self.obey(tenant, is_frozen)))
            }
            Message::Ask(ask) => {
                if let Some(waiting) = self.answer(ask) {
                    self.asks.push(waiting);
                    self.read_again(true);
                }
            }
        }
    }

    /// Scans begin and end with a reading of the state volume.
    fn read_again(&self, every_volume: bool) {
        let volumes = self
            .volumes
            .values()
            .filter(|volume| every_volume || volume.now.holds_state);
        volumes.for_each(|volume| (self.wiring.read_again)(volume.now.device));
    }

    fn obey(&mut self, tenant: TenantId, is_frozen: bool) -> Result<Standing, Error> {
        if !self.wards.contains_key(&tenant) && !self.settings.tenants.contains_key(&tenant) {
            return Err(Error::Unknown(tenant));
        }
        let ward = self.wards.entry(tenant.clone()).or_default();
        match &self.cgroups {
            Err(why) if is_frozen => return Err(Error::NoCgroups(why.clone())),
            _ if is_frozen => ward.hold(Reason::Operator, false),
            _ => ward.thaw_by_hand(self.settings.dry_run),
        }
        self.act();
        self.publish();
        self.read_again(false);
        match &self.wards[&tenant] {
            ward if is_frozen && ward.has_failed => Err(Error::Incomplete),
            ward => Ok(self.standing(&tenant, ward)),
        }
    }

    fn reload(&mut self) {
        let before = mem::replace(&mut self.settings, self.wiring.settings.get());
        if let Some(meter) = &mut self.meter {
            meter.rename(self.settings.subtrees());
        }
        for (tenant, ward) in &mut self.wards {
            if before.dry_run != self.settings.dry_run {
                let is_automatic = |reason: &Reason| *reason != Reason::Operator;
                ward.lift("pressure.dry_run has changed", before.dry_run, is_automatic);
            }
            ward.judge(terms(tenant, &self.settings, &self.handle));
        }
        self.make_round();
        self.read_again(true);
    }

    /// Freezes and thaws first, and tells afterwards. Returns whether there was anything to tell.
    fn act(&mut self) -> bool {
        for (tenant, ward) in &mut self.wards {
            if let (true, Ok(cgroups)) = (mem::take(&mut ward.is_unsettled), &self.cgroups) {
                cgroups.enforce(tenant, ward, &self.settings);
            }
        }
        let mut has_told = false;
        for (tenant, ward) in &mut self.wards {
            for notice in ward.notices.drain(..) {
                self.announcer.announce(Some(tenant), &notice);
                has_told = true;
            }
        }
        has_told
    }

    fn make_round(&mut self) {
        self.round_at = monotonic();
        let is_guarded = |tenant: &TenantId| self.settings.may_freeze(tenant);
        for tenant in self
            .settings
            .tenants
            .keys()
            .filter(|tenant| is_guarded(tenant))
        {
            self.wards.entry(tenant.clone()).or_default();
        }
        self.wards.retain(|tenant, ward| {
            ward.commands.retain(|cgroup| cgroup.exists());
            ward.is_unsettled |= !ward.holds.is_empty() || !ward.frozen.is_empty();
            is_guarded(tenant) || !ward.is_idle()
        });
        self.act();
        self.publish();
    }

    fn standing(&self, tenant: &TenantId, ward: &Ward) -> Standing {
        let in_force = ward.in_force(&self.settings).next();
        let written_to = ward
            .stakes
            .keys()
            .filter_map(|device| self.volumes.get(device));
        let others = written_to.filter(|volume| !volume.now.holds_state);
        Standing {
            tenant: tenant.clone(),
            is_frozen: in_force.is_some(),
            hold: in_force.or(ward.holds.first()).cloned(),
            used: ward.uppers.used(),
            limits: self.settings.limits(tenant).clone(),
            warnings: others.filter_map(Volume::warning).collect(),
        }
    }

    fn publish(&self) {
        let state = self.volumes.values().find(|volume| volume.now.holds_state);
        let wards = self.wards.iter();
        self.report.send_replace(Arc::new(Report {
            is_recovered: true,
            has_project_quotas: self.handle.projects.are_enforced(),
            has_probes: state.is_some_and(|volume| volume.is_measured),
            no_cgroups: self.cgroups.as_ref().err().cloned(),
            dry_run: self.settings.dry_run,
            warning: state.and_then(Volume::warning),
            tenants: wards
                .map(|(tenant, ward)| self.standing(tenant, ward))
                .collect(),
        }));
    }
}

/// As the workspaces will spell it, once it exists.
fn resolve(state_dir: &Path) -> PathBuf {
    let through = |above: &Path| {
        let rest = state_dir.strip_prefix(above).ok()?;
        Some(above.canonicalize().ok()?.join(rest).components().collect())
    };
    state_dir
        .ancestors()
        .find_map(through)
        .unwrap_or_else(|| state_dir.into())
}
