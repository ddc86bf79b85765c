//! What is outstanding at this instant: requests at each disk, and tasks in I/O wait.
//!
//! Looking at this, and not at what has completed, is what shows a hang while it lasts.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use awc_common::Device;

use super::{
    devices::{Devices, Volume},
    probes::{Peek, PendingMaps},
};

/// The state of one volume at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Moment {
    /// A request has been outstanding for longer than the threshold.
    pub some: bool,
    /// And none has completed for that long.
    pub full: bool,
    /// A tenant's task that last used this volume has waited for longer than the threshold.
    pub long_wait: bool,
}

struct Entry<'a> {
    slot: &'a [AtomicU64; 4],
    address: u64,
    since: Duration,
    account: u64,
    device: Device,
}

impl Entry<'_> {
    /// Frees the slot of something that ended unseen, unless it has just been used again.
    fn clear(&self) -> bool {
        let [address, since, ..] = self.slot;
        let was = u64::try_from(self.since.as_nanos()).unwrap_or(0);
        since.compare_exchange(was, 0, SeqCst, SeqCst).is_ok()
            && (address.compare_exchange(self.address, 0, SeqCst, SeqCst)).is_ok()
    }
}

fn entries(table: &[[AtomicU64; 4]]) -> impl Iterator<Item = Entry<'_>> {
    table.iter().filter_map(|slot| {
        let since = slot[1].load(SeqCst);
        if since == 0 {
            return None;
        }
        let [address, _, account, device] = slot.each_ref().map(|word| word.load(SeqCst));
        // The same time afterwards proves that the other words belong together.
        (address != 0 && slot[1].load(SeqCst) == since).then(|| Entry {
            slot,
            address,
            since: Duration::from_nanos(since),
            account,
            device: Device::unpack(device),
        })
    })
}

/// The accounts that have something outstanding, each with the nanoseconds that its unfinished
/// waits have lasted.
pub(super) fn in_use(maps: &PendingMaps, now: Duration) -> HashMap<u64, u64> {
    let mut accounts: HashMap<_, _> = entries(maps.requests)
        .map(|request| (request.account, 0))
        .collect();
    for wait in entries(maps.waits) {
        let ns = now.saturating_sub(wait.since).as_nanos();
        *accounts.entry(wait.account).or_default() += u64::try_from(ns).unwrap_or(0);
    }
    accounts
}

#[derive(Default)]
pub(super) struct Outstanding {
    /// What began before this is overdue.
    deadline: Duration,
    busy_disks: HashSet<u16>,
    overdue_disks: HashSet<u16>,
    long_waits: HashSet<u16>,
    /// Entries that turned out to have ended unseen.
    pub cleared: u64,
}

impl Outstanding {
    pub(super) fn scan(maps: &PendingMaps, peek: &Peek<'_>, deadline: Duration) -> Self {
        let mut found = Self {
            deadline,
            ..Self::default()
        };
        for request in entries(maps.requests) {
            let Device {
                disk, bio_based, ..
            } = request.device;
            // One that is confirmed is enough for its disk.
            if request.since < deadline && !found.overdue_disks.contains(&disk) {
                let is_real = match bio_based {
                    false => peek.is_request_outstanding(request.address),
                    true => peek.is_bio_outstanding(request.address),
                };
                if !is_real {
                    found.cleared += u64::from(request.clear());
                    continue;
                }
                found.overdue_disks.insert(disk);
            }
            found.busy_disks.insert(disk);
        }
        for wait in entries(maps.waits).filter(|wait| wait.since < deadline) {
            if !peek.is_task_waiting(wait.address) {
                found.cleared += u64::from(wait.clear());
            } else {
                found.long_waits.insert(wait.device.volume);
            }
        }
        found
    }

    /// `None` if none of the volume's disks is measured.
    pub(super) fn on(&self, volume: &Volume, devices: &Devices) -> Option<Moment> {
        let disks = (volume.stack.disks.iter()).filter_map(|disk| devices.find(disk.number));
        let disks: Vec<_> = disks.collect();
        // A bio at a stacked device also waits its turn in the queue of the disk beneath. While
        // that disk has work, the wait is load, and the disk speaks for itself.
        let is_queueing =
            (disks.iter()).any(|disk| !disk.bio_based && self.busy_disks.contains(&disk.disk));
        let slot = devices
            .find(volume.mount.device)
            .map(|device| device.volume);
        let mut moment = Moment {
            long_wait: slot.is_some_and(|slot| self.long_waits.contains(&slot)),
            ..Moment::default()
        };
        for disk in disks
            .iter()
            .filter(|disk| self.overdue_disks.contains(&disk.disk))
        {
            let full = devices.last_done(disk.disk) < self.deadline;
            moment.full |= full;
            moment.some |= full || !disk.bio_based || !is_queueing;
        }
        (!disks.is_empty()).then_some(moment)
    }
}
