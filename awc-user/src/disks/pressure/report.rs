//! What the ladder publishes, for the API and for everything that acts on a level.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Cause, Level, Stall, Thresholds};
use awc_sys::{block::DeviceNumber, space::Space};

/// Every watched volume that has answered `statvfs`, by path.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report {
    pub volumes: Vec<VolumeReport>,
    /// The paths of those that should have answered by now and never have.
    pub silent: Vec<Arc<str>>,
    /// Changes of level since the start.
    pub transitions: u64,
}

impl Report {
    /// The host's level is the worst of its volumes'.
    pub(crate) fn level(&self) -> Level {
        (self.volumes.iter().map(|volume| volume.level).max()).unwrap_or_default()
    }

    /// Whether those who wait for a report should be woken. On a calm host they sleep.
    pub(crate) fn is_news_after(&self, earlier: &Self) -> bool {
        let terms = |volume: &VolumeReport| (volume.device, volume.holds_state, volume.thresholds);
        self.level().max(earlier.level()) > Level::Normal
            || (self.volumes.iter().map(terms)).ne(earlier.volumes.iter().map(terms))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct VolumeReport {
    pub path: Arc<str>,
    pub device: DeviceNumber,
    pub filesystem: String,
    pub disks: Vec<String>,
    pub holds_state: bool,
    pub level: Level,
    pub cause: Option<Cause>,
    pub space: Space,
    /// On the monotonic clock.
    pub read_at: Duration,
    pub thresholds: Thresholds,
    pub stalls: Vec<Stall>,
    /// Bytes a second, while free space is falling.
    pub fill_rate: Option<u64>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Transition {
    pub at: SystemTime,
    pub volume: Arc<str>,
    pub from: Level,
    pub to: Level,
    /// `None` on a return to `NORMAL`.
    pub cause: Option<Cause>,
    pub free_bytes: u64,
    pub top_writers: Vec<(Arc<str>, u64)>,
}
