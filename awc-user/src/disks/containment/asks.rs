//! Answers those who ask first: a command that is about to start, and an `fallocate` that is waiting.
//!
//! A yes comes from the worst case of the figures at hand. A no comes only from figures that are newer than the
//! question, because the tenant may have just deleted something.

use std::time::Duration;

use tokio::sync::oneshot;

use super::{
    Reason, Resource,
    announce::Action,
    policy::Flow,
    uppers::over,
    ward::Ward,
    warden::{Warden, terms},
};
use crate::tenant::TenantId;
use awc_sys::process::monotonic;

/// A program that keeps trying makes one event in this time.
const QUIET: Duration = Duration::from_secs(10);

pub(super) struct Ask {
    pub tenant: TenantId,
    pub volume: Option<u64>,
    pub bytes: u64,
    pub at: Duration,
    pub reply: oneshot::Sender<Result<(), Reason>>,
}

impl Warden {
    /// Gives the ask back if it has to wait.
    pub(super) fn answer(&mut self, ask: Ask) -> Option<Ask> {
        if ask.reply.is_closed() {
            return None;
        }
        let verdict = self.verdict(&ask);
        if let (Err(reason), Some(ward)) = (&verdict, self.wards.get_mut(&ask.tenant)) {
            match reason {
                Reason::Upper { .. } if ward.uppers.scanned_at.is_none_or(|at| at < ask.at) => {
                    ward.uppers.is_asked_about = true;
                    return Some(ask);
                }
                Reason::Volume { device, .. }
                    if (self.volumes.values())
                        .any(|volume| volume.now.device.0 == *device && volume.now.at < ask.at) =>
                {
                    return Some(ask);
                }
                _ if ask.bytes > 0 => tell_of_refusal(ward, reason, ask.bytes),
                _ => {}
            }
        }
        // It may have left meanwhile.
        let _ = ask.reply.send(verdict);
        None
    }

    fn verdict(&mut self, ask: &Ask) -> Result<(), Reason> {
        let volume = self.volumes.values().find(|volume| match ask.volume {
            Some(device) => volume.now.device.as_stat() == device,
            None => volume.now.holds_state,
        });
        let stakes = self
            .wards
            .values()
            .filter_map(|ward| ward.stakes.get(&volume?.now.device));
        let promised = stakes.map(|stake| stake.shares.bytes.promised()).sum();
        let Some(ward) = self.wards.get_mut(&ask.tenant) else {
            return Ok(());
        };
        if ask.bytes == 0 {
            let hold = ward.in_force(&self.settings).next();
            return hold.map_or(Ok(()), |hold| Err(hold.reason.clone()));
        }
        let Some(volume) = volume.filter(|_| !self.settings.dry_run) else {
            return Ok(());
        };
        let terms = terms(&ask.tenant, &self.settings, &self.handle);
        let share = &mut ward
            .stakes
            .entry(volume.now.device)
            .or_default()
            .shares
            .bytes;
        let estimate = &mut ward.uppers.estimate.bytes;
        // A project quota does this in the kernel, but leaves the call what it had taken by then.
        if let Some(bound) = terms.limits.bytes.as_ref().filter(|_| ask.volume.is_none()) {
            let under_way = if volume.sees_allocation {
                share.promised()
            } else {
                0
            };
            let held = match ward.uppers.scanned_at.is_some_and(|at| at >= ask.at) {
                true => estimate.used(),
                false => estimate.at_most(),
            };
            let used = (held + under_way).saturating_add(ask.bytes);
            if used > bound.most || ward.uppers.scanned_at.is_none() {
                return Err(over(Resource::Bytes, used, bound));
            }
        }
        if let Some(zone) = volume.zones().bytes
            && ask.bytes > share.room(&zone, promised)
        {
            return Err(volume.shortage(&zone, share.weight()));
        }
        share.promise(monotonic(), ask.bytes);
        if ask.volume.is_none() && !volume.sees_allocation {
            estimate.advance(
                Flow {
                    added: ask.bytes,
                    released: 0,
                },
                ask.bytes,
            );
        }
        Ok(())
    }
}

fn tell_of_refusal(ward: &mut Ward, reason: &Reason, bytes: u64) {
    let now = monotonic();
    if ward.refused_at.is_none_or(|at| now >= at + QUIET) {
        ward.refused_at = Some(now);
        let message = reason.explain_refusal_of(bytes);
        ward.notify(Action::RefuseAllocation, reason.volume(), message, false);
    }
}
