//! What the warden does with each reading of a volume: charge the growth, stop whoever must stop,
//! start scans, and tell the probes when to ask for the next.

use std::{collections::hash_map::Entry, io, mem};

use super::{Message, Warden, terms};
use crate::{
    disks::{
        containment::{
            Both, Containment, Reading, Reason, Resource,
            announce::{Action, Notice},
            projects::Quota,
            survey,
            volume::Volume,
        },
        pressure::Level,
    },
    tenant::TenantId,
};
use awc_sys::{
    block::DeviceNumber,
    process::{monotonic, spawn_vital},
};

impl Warden {
    pub(super) fn keep_only(&mut self, watched: &[DeviceNumber]) {
        self.volumes.retain(|device, _| watched.contains(device));
        let is_gone = |reason: &Reason| matches!(*reason, Reason::Volume { device, .. } if !watched.contains(&DeviceNumber(device)));
        for ward in self.wards.values_mut() {
            ward.stakes.retain(|device, _| watched.contains(device));
            ward.lift(
                "its volume is no longer watched",
                self.settings.dry_run,
                is_gone,
            );
        }
    }

    pub(super) fn take_in(&mut self, reading: Reading) {
        let (device, holds_state) = (reading.device, reading.holds_state);
        match self.volumes.entry(device) {
            Entry::Occupied(known) => {
                let volume = known.into_mut();
                volume.before = mem::replace(&mut volume.now, reading);
            }
            Entry::Vacant(new) => {
                new.insert(Volume::new(reading, self.wiring.observer.as_deref()));
            }
        }
        self.read_probes();
        let volume = &self.volumes[&device];
        let has_moved = volume.now.level != volume.before.level;
        for (tenant, ward) in &mut self.wards {
            let can_freeze = !ward.commands.is_empty() || self.settings.may_freeze(tenant);
            ward.weigh(
                volume,
                can_freeze,
                self.settings.dry_run,
                self.wiring.relax_after,
            );
            if holds_state {
                let terms = terms(tenant, &self.settings, &self.handle);
                ward.uppers.may_have_changed |= volume.now.space != volume.before.space;
                ward.uppers.end_scan(terms);
                ward.judge(terms);
            }
        }
        self.warn(device);
        let has_told = self.act();
        self.set_budget(device);
        if has_told || has_moved {
            self.publish();
        }
        let asks = mem::take(&mut self.asks).into_iter();
        self.asks = asks.filter_map(|ask| self.answer(ask)).collect();
        if holds_state {
            self.set_quotas(device);
            self.start_scans();
        }
    }

    fn read_probes(&mut self) {
        let Some(meter) = self.meter.as_mut().filter(|_| !self.wards.is_empty()) else {
            return;
        };
        for activity in meter.read(|tenant| self.wards.contains_key(tenant)) {
            let (ward, volume) = (
                self.wards.get_mut(&*activity.tenant),
                self.volumes.get(&activity.volume),
            );
            if let Some((ward, volume)) = ward.zip(volume) {
                let flow = &mut ward.stakes.entry(activity.volume).or_default().flow;
                flow.count(&activity.counters, volume.sees_allocation);
            }
        }
    }

    fn warn(&mut self, device: DeviceNumber) {
        let volume = &self.volumes[&device];
        let Some(message) = volume
            .warning()
            .filter(|_| volume.now.level > volume.before.level)
        else {
            return;
        };
        let notice = || Notice {
            action: Action::Warn,
            volume: Some(volume.now.path.to_string()),
            message: message.clone(),
            dry_run: false,
        };
        self.announcer.announce(None, &notice());
        for ward in self.wards.values_mut() {
            if ward.stakes.contains_key(&device)
                || (volume.now.holds_state && ward.uppers.count > 0)
            {
                ward.notices.push(notice());
            }
        }
    }

    /// One budget serves the whole volume: the least that could put any running tenant in the wrong.
    fn set_budget(&self, device: DeviceNumber) {
        let (volume, Some(observer)) = (&self.volumes[&device], &self.wiring.observer) else {
            return;
        };
        let (zones, mut budget) = (volume.zones(), volume.now.budget);
        let for_zones = Resource::ALL
            .into_iter()
            .filter_map(|resource| Some(zones[resource]?.budget()))
            .min();
        for (tenant, ward) in &self.wards {
            if !ward.commands.is_empty() || self.settings.may_freeze(tenant) {
                let is_limited =
                    volume.now.holds_state && ward.uppers.count > 0 && ward.holds.is_empty();
                let terms = terms(tenant, &self.settings, &self.handle);
                let for_limits = ward.uppers.budget(terms).filter(|_| is_limited);
                budget = for_zones
                    .into_iter()
                    .chain(for_limits)
                    .fold(budget, u64::min);
            }
        }
        if budget < volume.now.budget {
            observer.wake_after(device, budget);
        }
    }

    fn set_quotas(&mut self, device: DeviceNumber) {
        if !self.handle.projects.are_enforced() {
            return;
        }
        let volume = &self.volumes[&device].now;
        for (tenant, ward) in self
            .wards
            .iter_mut()
            .filter(|(_, ward)| ward.uppers.count > 0)
        {
            let quota = Quota::of(tenant, &self.settings, volume.level == Level::Emergency);
            if ward.quota.replace(quota) == Some(quota) {
                continue;
            }
            // That thread never ends.
            let _ = self.quotas.send((tenant.clone(), quota));
            if quota.is_capped {
                let message = format!(
                    "its workspaces cannot grow while {} is at {}",
                    volume.path, volume.level
                );
                ward.notify(Action::Cap, Some(&volume.path), message, false);
            }
        }
    }

    /// Each has a thread, so that a tenant with millions of files keeps no other paused.
    fn start_scans(&mut self) {
        for (tenant, ward) in &mut self.wards {
            let terms = terms(tenant, &self.settings, &self.handle);
            if !ward
                .uppers
                .begin_scan(terms, ward.is_over_limit(), ward.is_paused, monotonic())
            {
                continue;
            }
            let cgroups = self
                .cgroups
                .as_ref()
                .map(|cgroups| cgroups.all_of(tenant, ward, &self.settings));
            let (handle, scanned, cgroups) = (
                self.handle.clone(),
                tenant.clone(),
                cgroups.unwrap_or_default(),
            );
            let scan = move || {
                let found = scan(&handle, &scanned, &cgroups);
                report_scan(&handle, scanned, found);
            };
            if let Err(error) = spawn_vital("scan", scan) {
                report_scan(&self.handle, tenant.clone(), Err(error));
            }
        }
    }
}

/// The kernel's count misses what has left the project, and a scan what a stranger holds open.
fn scan(
    handle: &Containment,
    tenant: &TenantId,
    cgroups: &[std::path::PathBuf],
) -> io::Result<Both<u64>> {
    let walked = survey::measure(&handle.projects.homes(tenant), cgroups)?;
    let counted = handle.projects.usage(tenant)?;
    Ok(Both::each(|resource| {
        walked[resource].max(counted[resource])
    }))
}

fn report_scan(handle: &Containment, tenant: TenantId, found: io::Result<Both<u64>>) {
    let found =
        found.inspect_err(|error| tracing::warn!(%tenant, %error, "cannot scan its workspaces"));
    handle.tell(Message::Scanned(tenant, found.ok()));
}
