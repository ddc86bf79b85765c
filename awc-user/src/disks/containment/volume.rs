//! A watched volume as containment sees it: its last two readings, and what the probes count on it.

use std::{sync::Arc, time::Duration};

use awc_sys::{block::DeviceNumber, space::Space};

use super::{
    PerResource, Reason, Resource,
    coverage::Unprotected,
    policy::{Delta, Headroom, Interval, VolumeLoss},
};
use crate::disks::{
    observe::{Observer, Probe},
    pressure::{Level, Thresholds},
};

#[derive(Clone, Debug)]
pub(crate) struct VolumeReading {
    pub device: DeviceNumber,
    pub path: Arc<str>,
    pub filesystem: String,
    pub holds_state: bool,
    pub level: Level,
    /// When free space was read, on the monotonic clock.
    pub at: Duration,
    pub space: Space,
    pub thresholds: Thresholds,
}

pub(super) struct Volume {
    pub latest: VolumeReading,
    pub previous: VolumeReading,
    /// Whether the probes count writes to this volume.
    pub is_measured: bool,
    /// Whether the probes also count deletions, and space that is allocated without being written.
    pub sees_allocation: bool,
    /// What the probes have counted since the last reading for tenants that cannot be frozen.
    pub unfreezable: PerResource<Delta>,
    pub loss: PerResource<VolumeLoss>,
    pub checks_since_reading: u32,
}

impl Volume {
    pub(super) fn new(latest: VolumeReading, observer: Option<&Observer>) -> Self {
        let measuring = observer.filter(|observer| observer.measures(latest.device));
        let probes = measuring.map(Observer::probes).unwrap_or_default();
        let mut previous = latest.clone();
        previous.level = Level::Normal;
        Self {
            is_measured: Probe::DirtyPages.is_attached(&probes) && latest.filesystem != "tmpfs",
            sees_allocation: Probe::for_growth(&latest.filesystem)
                .is_some_and(|probe| probe.is_attached(&probes)),
            unfreezable: PerResource::default(),
            loss: PerResource::default(),
            checks_since_reading: 0,
            previous,
            latest,
        }
    }

    pub(super) fn holds_state(&self) -> bool {
        self.latest.holds_state
    }

    pub(super) fn headroom(&self, resource: Resource) -> Option<Headroom> {
        Headroom::of(resource, &self.latest.space, &self.latest.thresholds)
    }

    pub(super) fn last_interval(&self, resource: Resource) -> Option<Interval> {
        let (latest, previous) = (&self.latest, &self.previous);
        Some(Interval {
            now: latest.at,
            elapsed: latest.at.saturating_sub(previous.at),
            free_before: Headroom::of(resource, &previous.space, &previous.thresholds)?.free,
            headroom: self.headroom(resource)?,
        })
    }

    /// Brings `loss` up to the latest reading.
    pub(super) fn advance(&mut self) {
        for resource in Resource::ALL {
            let unfreezable = std::mem::take(&mut self.unfreezable[resource]);
            if let Some(interval) = self.last_interval(resource) {
                self.loss[resource].advance(&interval, unfreezable);
            }
        }
    }

    pub(super) fn freeze_reason(&self, headroom: &Headroom, taken: u64) -> Reason {
        Reason::Volume {
            resource: headroom.resource,
            device: self.latest.device.0,
            path: self.latest.path.to_string(),
            taken,
            free: headroom.free,
            emergency: headroom.emergency,
        }
    }

    /// The warning has no figures, because `awc run` prints it again whenever its text changes.
    pub(super) fn warning(&self, unprotected: Option<Unprotected>) -> Option<String> {
        let VolumeReading { path, level, .. } = &self.latest;
        let risk = match (level, unprotected) {
            (Level::UpperWritesAtRisk, _) => "may soon fail with ENOSPC".into(),
            (Level::Emergency, None) => {
                "may fail with ENOSPC, and a tenant that adds data is stopped if it runs under \
                 `awc run` or has `freeze = true`"
                    .into()
            }
            (Level::Emergency, Some(why)) => {
                format!(
                    "may fail with ENOSPC, and nobody can be stopped, because {}",
                    why.cause()
                )
            }
            _ => return None,
        };
        let advice = "the volume is nearly full, so delete the files on it that you do not need";
        Some(format!(
            "{path} is at {level}: writes to it {risk}; {advice}"
        ))
    }
}
