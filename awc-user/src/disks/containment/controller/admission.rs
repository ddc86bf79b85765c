//! Decides whether a command may start, and whether a large allocation or write may go ahead.
//!
//! A request is granted at once if it fits in the worst case of the figures at hand. It is refused
//! only on figures that are newer than the request, because the tenant may have just deleted files.

use std::time::Duration;

use awc_sys::{block::DeviceNumber, process::monotonic};
use tokio::sync::oneshot;

use super::Controller;
use crate::{
    disks::containment::{
        Reason, Resource,
        events::{Action, Event},
        policy::{Delta, GRANT_LIFETIME},
    },
    tenant::TenantId,
};

/// A tenant's refusals make at most one event in this time, since a program may keep trying.
const REFUSAL_EVENT_INTERVAL: Duration = Duration::from_secs(10);

/// One write may take a tenant this far past its limit, where the tenant is then frozen.
const WRITE_OVERSHOOT: u64 = 24 << 20;

/// The arguments of `Containment::admit`, with the channel for its answer.
pub(in crate::disks::containment) struct AdmissionRequest {
    pub tenant: TenantId,
    pub volume: Option<u64>,
    pub bytes: u64,
    /// A program has no other way to make a write, so a freeze after it is better than a refusal.
    pub is_write: bool,
    pub asked_at: Duration,
    pub reply: oneshot::Sender<Result<(), Reason>>,
}

impl Controller {
    /// Gives the request back if it has to wait for a newer scan or reading.
    pub(super) fn try_answer(&mut self, request: AdmissionRequest) -> Option<AdmissionRequest> {
        if request.reply.is_closed() {
            return None;
        }
        let decision = self.decide(&request);
        // The room that earlier calls were granted may turn out not to be needed.
        let is_patient = request.is_write && monotonic() < request.asked_at + 2 * GRANT_LIFETIME;
        let has_grants = || {
            self.volumes
                .keys()
                .any(|&device| self.pending_on(device) > 0)
        };
        if decision.is_err() && is_patient && has_grants() {
            return Some(request);
        }
        if let (Err(reason), Some(state)) =
            (&decision, self.tenants.get_mut(request.tenant.as_str()))
        {
            let volume = reason.device().and_then(|device| self.volumes.get(&device));
            if volume.is_some_and(|volume| volume.latest.at < request.asked_at) {
                return Some(request);
            }
            let is_scan_fresh = state.uppers.was_scanned_since(request.asked_at);
            if matches!(reason, Reason::Upper { .. }) && !is_scan_fresh {
                state.uppers.is_scan_requested = true;
                return Some(request);
            }
            let (now, last) = (monotonic(), state.refusal_recorded_at);
            if request.bytes > 0 && last.is_none_or(|at| now >= at + REFUSAL_EVENT_INTERVAL) {
                state.refusal_recorded_at = Some(now);
                let text = reason.explain_refusal_of(request.bytes);
                let event = Event::new(Action::RefuseAllocation, reason.volume(), &text, false);
                state.events.push(event);
            }
        }
        // The caller may have stopped waiting.
        let _ = request.reply.send(decision);
        None
    }

    /// The bytes that all tenants have been granted on a volume, and that no reading shows yet.
    fn pending_on(&self, device: DeviceNumber) -> u64 {
        let states = self.tenants.values();
        let uses = states.filter_map(|state| state.volumes.get(&device));
        uses.map(|usage| usage.growth.bytes.pending()).sum()
    }

    fn decide(&mut self, request: &AdmissionRequest) -> Result<(), Reason> {
        let (bytes, is_in_workspace) = (request.bytes, request.volume.is_none());
        let volume = self.volumes.values().find(|volume| match request.volume {
            Some(device) => volume.latest.device.as_stat() == device,
            None => volume.holds_state(),
        });
        let all_pending = volume.map_or(0, |volume| self.pending_on(volume.latest.device));
        let Some(state) = self.tenants.get_mut(request.tenant.as_str()) else {
            return Ok(());
        };
        let is_exempt = self.settings.dry_run || self.settings.protects(request.tenant.as_str());
        if bytes == 0 {
            let freeze = state.freezes_in_force(&self.settings).next();
            return freeze.map_or(Ok(()), |freeze| Err(freeze.reason.clone()));
        }
        let Some(volume) = volume.filter(|_| !is_exempt) else {
            return Ok(());
        };
        let usage = state.volumes.entry(volume.latest.device).or_default();
        let (growth, uppers) = (&mut usage.growth.bytes, &mut state.uppers);
        // A project quota would fail the call too, but the file would keep what it had got by then.
        if is_in_workspace && let Some(limit) = &self.settings.limits(&request.tenant).bytes {
            let mut used = match uppers.was_scanned_since(request.asked_at) {
                true => uppers.estimate.bytes.used(),
                false => uppers.estimate.bytes.worst_case(),
            };
            if volume.sees_allocation {
                used += growth.granted();
            }
            let used = used.saturating_add(bytes);
            let overshoot = if request.is_write { WRITE_OVERSHOOT } else { 0 };
            if used > limit.max.saturating_add(overshoot) || uppers.scanned_at.is_none() {
                return Err(limit.exceeded(Resource::Bytes, used));
            }
        }
        if let Some(headroom) = volume.headroom(Resource::Bytes)
            && bytes > growth.max_grant(&headroom, all_pending)
            && !(request.is_write && headroom.has_room_for_write(bytes, all_pending))
        {
            return Err(volume.freeze_reason(&headroom, growth.taken()));
        }
        growth.grant(monotonic(), bytes);
        // No probe will count this allocation, so it is counted here.
        if is_in_workspace && !volume.sees_allocation {
            let (added, estimate) = (bytes, &mut uppers.estimate.bytes);
            estimate.advance(Delta { added, released: 0 });
        }
        Ok(())
    }
}
