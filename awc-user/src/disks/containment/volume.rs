//! A watched volume, as the warden knows it.

use std::{sync::Arc, time::Duration};

use super::{
    Both, Reason,
    policy::{Step, Zone},
};
use crate::disks::{
    observe::{Observer, Probe},
    pressure::{Level, Thresholds},
};
use awc_sys::{block::DeviceNumber, space::Space};

#[derive(Clone, Debug)]
pub(crate) struct Reading {
    pub device: DeviceNumber,
    pub path: Arc<str>,
    pub filesystem: String,
    pub holds_state: bool,
    pub level: Level,
    /// On the monotonic clock.
    pub at: Duration,
    pub space: Space,
    pub thresholds: Thresholds,
    /// How much the ladder lets be written before the next reading.
    pub budget: u64,
}

pub(super) struct Volume {
    pub now: Reading,
    pub before: Reading,
    /// Whether the probes count what is written to it.
    pub is_measured: bool,
    /// Whether they also count what is taken without being written.
    pub sees_allocation: bool,
}

impl Volume {
    pub(super) fn new(reading: Reading, observer: Option<&Observer>) -> Self {
        let measuring = observer.filter(|observer| observer.measures(reading.device));
        let probes = measuring.map(Observer::probes).unwrap_or_default();
        Self {
            is_measured: Probe::DirtyPages.is_attached(&probes) && reading.filesystem != "tmpfs",
            sees_allocation: match &*reading.filesystem {
                "ext4" => Probe::Ext4Allocation.is_attached(&probes),
                "xfs" => Probe::XfsAllocation.is_attached(&probes),
                _ => false,
            },
            before: Reading {
                level: Level::Normal,
                ..reading.clone()
            },
            now: reading,
        }
    }

    pub(super) fn zones(&self) -> Both<Option<Zone>> {
        Zone::of(&self.now.space, &self.now.thresholds)
    }

    pub(super) fn steps(&self) -> Both<Option<Step>> {
        let (now, before) = (
            self.zones(),
            Zone::of(&self.before.space, &self.before.thresholds),
        );
        Both::each(|resource| {
            Some(Step {
                now: self.now.at,
                elapsed: self.now.at.saturating_sub(self.before.at),
                free_before: before[resource]?.free,
                zone: now[resource]?,
                preallocates: self.now.filesystem == "xfs",
                sees_releases: self.sees_allocation && self.now.filesystem == "ext4",
            })
        })
    }

    /// The reason to stop a tenant that has taken this much.
    pub(super) fn shortage(&self, zone: &Zone, taken: u64) -> Reason {
        Reason::Volume {
            resource: zone.resource,
            device: self.now.device.0,
            path: self.now.path.to_string(),
            taken,
            free: zone.free,
            emergency: zone.emergency,
        }
    }

    /// It stays the same for as long as the level does.
    pub(super) fn warning(&self) -> Option<String> {
        let Reading { path, level, .. } = &self.now;
        let outlook = match level {
            Level::UpperWritesAtRisk => "writes to it may soon fail with ENOSPC",
            Level::Emergency => {
                "writes to it may fail with ENOSPC, and whoever adds to it is stopped"
            }
            _ => return None,
        };
        Some(format!(
            "{path} is at {level}: {outlook}; delete what you can"
        ))
    }
}
