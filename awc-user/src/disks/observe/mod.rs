//! The probes, and the accounting that turns their counters into tenants' usage.
//!
//! Locks are taken in the order accounting, programs, devices. The ladder's thread never takes the
//! first, and shares the others with every thread that serves a caller, so no caller can delay it.

mod accounting;
mod carry;
mod cgroups;
mod counters;
mod devices;
mod growth;
mod hot_files;
mod ledger;
mod naming;
mod outstanding;
mod probes;
mod wake;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use awc_common::{Account, MAX_KEYED_ACCOUNTS, NO_VOLUME, Tally};
use aya::maps::{Array, MapData};
use parking_lot::{Mutex, MutexGuard, RwLock};

use self::{
    accounting::Accounting,
    cgroups::Cgroups,
    counters::Counters,
    devices::Devices,
    ledger::{Ledger, Row},
    outstanding::Outstanding,
    probes::{Capacity, PendingMaps, Programs, WakeMaps},
    wake::Ring,
};
pub(crate) use self::{
    counters::bytes_put,
    devices::{DiskUsage, Volume},
    growth::Meter,
    hot_files::HotFile,
    naming::{OTHER, Subtrees, user_tenant},
    outstanding::Moment,
    probes::{Probe, ProbeState},
};
use awc_sys::{
    block::{self, DeviceNumber},
    cgroup::Hierarchy,
    memory::Memo,
    mounts::MountTable,
    process::{monotonic, spawn_urgent},
};

/// The accounts map has a copy for each CPU. It is sized to take this much kernel memory at most.
const ACCOUNTS_BYTES: usize = 64 << 20;
/// Callers that come closer together than this share a sample.
const FRESH_FOR: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub tenants: Vec<Subtrees>,
    /// Tenants named from their cgroups that may have a row of their own.
    pub max_tenants: usize,
    /// Files with dirty pages whose owners the kernel can remember.
    pub max_dirty_files: u32,
}

pub(crate) enum WakeUp {
    /// This filesystem's byte budget is spent.
    Volume(DeviceNumber),
    /// The maps are filling: call [`Observer::sample`] soon.
    Accounting,
}

pub(crate) struct TenantUsage {
    pub name: Arc<str>,
    pub total: Account,
    pub volumes: Vec<(Arc<str>, Account)>,
    pub frozen: bool,
    pub hot_files: Vec<HotFile>,
}

/// How the probes themselves are doing.
pub(crate) struct Health {
    /// Each kind of event that was lost or not charged to its tenant, with its count.
    pub lost: Vec<(&'static str, u64)>,
    pub accounts: usize,
    pub max_accounts: usize,
}

pub(crate) struct Observer {
    programs: RwLock<Programs>,
    /// Absent if cgroups cannot be named.
    accounting: Option<Mutex<Accounting>>,
    devices: RwLock<Devices>,
    pending: PendingMaps,
    tap: growth::Tap,
    shares: Mutex<Array<MapData, u64>>,
    tallies: Array<MapData, u64>,
    unseen_ends: AtomicU64,
    max_accounts: usize,
    cpus: usize,
}

/// The rings, until [`Observer::listen`] takes them.
pub(crate) struct Rings(WakeMaps);

impl Observer {
    /// If the object cannot be loaded at all, gives each probe's state, which says why.
    pub(crate) fn start(
        settings: &Settings,
        mounts: &MountTable,
    ) -> Result<(Self, Rings), Vec<ProbeState>> {
        let cpus = aya::util::nr_cpus()
            .map_err(|(path, error)| ProbeState::all_failed(&format!("{path}: {error}")))?;
        let max_accounts =
            (ACCOUNTS_BYTES / cpus / size_of::<Account>()).clamp(1024, MAX_KEYED_ACCOUNTS as usize);
        let max_accounts: usize = 1 << max_accounts.ilog2();
        let capacity = Capacity {
            accounts: u32::try_from(max_accounts).unwrap_or(u32::MAX),
            dirty_files: settings.max_dirty_files,
        };
        let hierarchy = Hierarchy::open(mounts);
        let (programs, maps) =
            Programs::load(&capacity, hierarchy.as_ref().err().map(String::as_str))
                .map_err(|reason| ProbeState::all_failed(&reason))?;

        let configured = settings.tenants.iter().map(|entry| entry.tenant.as_str());
        let ledger = Ledger::new(configured, settings.max_tenants);
        let cgroups = hierarchy
            .ok()
            .map(|hierarchy| Cgroups::new(hierarchy, settings.tenants.clone()));
        let observer = Self {
            programs: programs.into(),
            accounting: cgroups
                .map(|cgroups| Accounting::new(maps.accounts, cgroups, ledger).into()),
            devices: Devices::new(maps.devices, cpus).into(),
            pending: maps.pending,
            tap: maps.tap,
            shares: maps.shares.into(),
            tallies: maps.tallies,
            unseen_ends: AtomicU64::new(0),
            max_accounts,
            cpus,
        };
        Ok((observer, Rings(maps.wake)))
    }

    /// Starts the thread that calls `woken`.
    pub(crate) fn listen(
        self: Arc<Self>,
        rings: Rings,
        woken: impl Fn(WakeUp) + Send + 'static,
    ) -> io::Result<()> {
        spawn_urgent("wake-ups", move || {
            wake::listen(rings.0, |ring| match ring {
                Ring::Accounting => woken(WakeUp::Accounting),
                Ring::Volume(slot) => {
                    let device = self.devices.read().volume_device(slot);
                    device
                        .into_iter()
                        .for_each(|device| woken(WakeUp::Volume(device)));
                }
            })
        })
    }

    pub(crate) fn probes(&self) -> Vec<ProbeState> {
        self.programs.read().states.clone()
    }

    /// Measures these volumes from now on, and every disk.
    pub(crate) fn watch(&self, volumes: &[Volume]) {
        let disks = block::disks();
        self.devices.write().set(monotonic(), volumes, &disks);
        self.programs.write().attach_loaded_modules();
    }

    /// Whether writes to this filesystem are charged to tenants and ring wake-ups.
    pub(crate) fn measures(&self, filesystem: DeviceNumber) -> bool {
        self.slot(filesystem).is_some()
    }

    /// Asks for one wake-up, at the latest when `bytes` more have been put on this filesystem.
    pub(crate) fn wake_after(&self, filesystem: DeviceNumber, bytes: u64) {
        if let Some(slot) = self.slot(filesystem) {
            // The index is in range, and nothing else can make this fail.
            let _ = self
                .shares
                .lock()
                .set(slot.into(), bytes / self.cpus as u64, 0);
        }
    }

    /// The state of each volume now, or `None` for one whose stall the probes cannot see.
    pub(crate) fn moments(&self, volumes: &[&Volume], threshold: Duration) -> Vec<Option<Moment>> {
        let programs = self.programs.read();
        if !programs.is_attached(Probe::BlockLatency) {
            return vec![None; volumes.len()];
        }
        let outstanding = Outstanding::scan(
            &self.pending,
            &programs.peek(),
            monotonic().saturating_sub(threshold),
        );
        self.unseen_ends.fetch_add(outstanding.cleared, Relaxed);
        let devices = self.devices.read();
        volumes
            .iter()
            .map(|volume| outstanding.on(volume, &devices))
            .collect()
    }

    /// Brings the accounting up to date, which also empties the probes' maps.
    pub(crate) fn sample(&self) {
        self.sampled(Duration::ZERO);
    }

    /// Adds the totals that an earlier daemon left in `memo`, and keeps them there from now on.
    pub(crate) fn carry_on(&self, memo: Memo) {
        if let Some(accounting) = &self.accounting {
            let (mut accounting, saved) = (accounting.lock(), memo.load().unwrap_or_default());
            carry::restore(&mut accounting.ledger, &saved, monotonic());
            accounting.memo = Some(memo);
        }
    }

    /// Finds out whose a cgroup is while its mark can still be read.
    pub(crate) fn learn_cgroup(&self, id: u64) {
        if let Some(accounting) = &self.accounting {
            accounting.lock().cgroups.tenancy(id);
        }
    }

    /// Charges by these subtrees from now on. What has been charged stays where it is.
    pub(crate) fn rename(&self, tenants: Vec<Subtrees>) {
        if let Some(mut accounting) = self.sampled(Duration::ZERO) {
            (accounting.ledger).fix(tenants.iter().map(|entry| entry.tenant.as_str()));
            accounting.cgroups.rename(tenants);
        }
    }

    /// Who put most on a volume in the last ten seconds, as of the last sample.
    pub(crate) fn top_writers(&self, volume: &str) -> Vec<(Arc<str>, u64)> {
        let writers = |accounting: &Mutex<Accounting>| {
            accounting.lock().ledger.top_writers(monotonic(), volume)
        };
        self.accounting.as_ref().map(writers).unwrap_or_default()
    }

    /// The tenants that `wanted` accepts, and when they were sampled.
    pub(crate) fn tenants(&self, wanted: impl Fn(&str) -> bool) -> (Duration, Vec<TenantUsage>) {
        self.usage(wanted, |_, _| None)
    }

    /// Every tenant, less what earlier daemons counted. That can be added at any moment.
    pub(crate) fn tenants_in_this_run(&self) -> Vec<TenantUsage> {
        let carried = |row: &Row, volume: Option<&str>| match volume {
            Some(path) => row.carried.1.get(path).copied(),
            None => Some(row.carried.0),
        };
        self.usage(|_| true, carried).1
    }

    fn usage(
        &self,
        wanted: impl Fn(&str) -> bool,
        left_out: impl Fn(&Row, Option<&str>) -> Option<Account>,
    ) -> (Duration, Vec<TenantUsage>) {
        let Some(mut accounting) = self.sampled(FRESH_FOR) else {
            return (monotonic(), Vec::new());
        };
        let now = accounting.sampled_at;
        let Accounting {
            ledger, cgroups, ..
        } = &mut *accounting;
        let rows = ledger.rows.iter_mut().filter(|(name, _)| wanted(name));
        let tenants = rows.map(|(name, row)| {
            row.files.refresh(now, |file| {
                let programs = self.programs.read();
                programs
                    .peek()
                    .is_unlinked(file.address, file.inode, file.generation)
                    == Some(true)
            });
            let volumes = row.volumes.iter();
            let rest = |all: Account, volume| all.since(&left_out(row, volume).unwrap_or_default());
            TenantUsage {
                name: name.clone(),
                total: rest(row.total, None),
                volumes: volumes
                    .map(|(path, (account, _))| (path.clone(), rest(*account, Some(&**path))))
                    .collect(),
                frozen: cgroups.is_frozen(name, row.root.as_ref()),
                hot_files: row.files.hottest(now),
            }
        });
        (now, tenants.collect())
    }

    pub(crate) fn disks(&self) -> Vec<DiskUsage> {
        self.devices.read().usage()
    }

    pub(crate) fn health(&self) -> Health {
        let tallied = [
            ("account_overflow", Tally::AccountOverflow),
            ("owner", Tally::OwnerLost),
            ("request_latency", Tally::RequestLost),
            ("tenant_latency", Tally::SubmitterLost),
            ("wait", Tally::WaitLost),
            ("cgroup_name", Tally::CgroupNameLost),
            ("wake_up", Tally::WakeLost),
        ];
        let count = |tally| self.tallies.get(&(tally as u32), 0).unwrap_or(0);
        let mut lost = tallied.map(|(kind, tally)| (kind, count(tally))).to_vec();
        lost.push(("completion", self.unseen_ends.load(Relaxed)));
        lost.push(("skipped_run", self.programs.read().skipped_runs()));
        Health {
            lost,
            accounts: self
                .accounting
                .as_ref()
                .map_or(0, |accounting| accounting.lock().entries),
            max_accounts: self.max_accounts,
        }
    }

    fn slot(&self, filesystem: DeviceNumber) -> Option<u16> {
        Some(self.devices.read().find(filesystem)?.volume).filter(|&slot| slot != NO_VOLUME)
    }

    fn sampled(&self, max_age: Duration) -> Option<MutexGuard<'_, Accounting>> {
        let asked_at = monotonic();
        let mut accounting = self.accounting.as_ref()?.lock();
        if accounting.sampled_at + max_age <= asked_at {
            let volumes = self.devices.read().volume_names();
            let in_use = || outstanding::in_use(&self.pending, monotonic());
            accounting.sample(monotonic(), &volumes, in_use);
        }
        Some(accounting)
    }
}
