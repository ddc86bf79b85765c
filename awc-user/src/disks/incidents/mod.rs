//! Records incidents. An incident lasts from when a volume leaves `NORMAL` until it is back.
//!
//! Levels and free space are recorded for the host. A tenant's writes, and its naming as the culprit,
//! are recorded for that tenant, so that no other tenant can read them and offboarding deletes them.

mod records;
mod tenants;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use awc_text::Bytes;

pub(crate) use self::records::{IncidentData, IncidentDetail, WrittenFile};
use self::tenants::TenantCounters;
use super::{
    blame::{Blames, Verdict},
    observe::TenantUsage,
    pressure::{Level, Report, Transition, VolumeReport},
};
use crate::history::{HOST, Kind, Record, Recorder, millis, now};

/// The time between samples outside an incident, and the longest time during one.
const IDLE_INTERVAL: Duration = Duration::from_mins(1);
/// How many samples from before an incident are kept as its lead-up.
const LEAD_UP_SAMPLES: usize = 5;
/// A smaller change is not recorded, or each commit of the daemon's would cause another record.
const MIN_CHANGE_BYTES: u64 = 1 << 20;

/// The volumes' levels and the tenants' counters at one moment.
pub(crate) struct HostSample {
    pub report: Arc<Report>,
    pub blames: Blames,
    /// The paths of the volumes on which net growth is measured.
    pub growth_measured: Vec<Arc<str>>,
    pub tenants: Vec<TenantUsage>,
    /// Bytes evicted from the cache since the daemon started.
    pub evicted_bytes: u64,
}

/// A volume's counters at one time.
#[derive(Clone, Default)]
struct Counters {
    at: u64,
    free_bytes: u64,
    evicted_bytes: u64,
    tenants: BTreeMap<Arc<str>, TenantCounters>,
    /// The verdict that was last recorded, with its culprit.
    blame: Option<(Verdict, Option<Arc<str>>)>,
}

#[derive(Default)]
struct VolumeState {
    was_normal: bool,
    lead_up: VecDeque<Counters>,
    /// When the current incident began, and the values of the counters that were last recorded.
    incident: Option<(u64, Counters)>,
}

pub(crate) struct IncidentTracker {
    recorder: Recorder,
    volumes: BTreeMap<Arc<str>, VolumeState>,
}

impl IncidentTracker {
    pub(crate) fn new(recorder: Recorder) -> Self {
        let volumes = BTreeMap::new();
        Self { recorder, volumes }
    }

    /// Records `changes` of level, and the progress of each incident. Returns the time until the
    /// next sample, which grows with the age of the youngest incident.
    pub(crate) fn observe(&mut self, sample: &HostSample, changes: &[Transition]) -> Duration {
        let (recorder, volumes) = (&self.recorder, &sample.report.volumes);
        let is_watched = |path: &Arc<str>| volumes.iter().any(|volume| volume.path == *path);
        self.volumes.retain(|path, _| is_watched(path));
        let mut pause = IDLE_INTERVAL;
        for volume in volumes {
            let state = self.volumes.entry(volume.path.clone()).or_default();
            let recorder = VolumeRecorder {
                recorder,
                sample,
                volume,
            };
            for change in changes.iter().filter(|change| change.volume == volume.path) {
                recorder.record_level(state, change);
            }
            match &mut state.incident {
                Some((began, recorded)) => {
                    recorder.record_progress(recorded);
                    let age = Duration::from_millis(now().saturating_sub(*began));
                    pause = pause.min((age / 20).max(Duration::from_secs(1)));
                }
                None => state.add_lead_up(recorder.counters(), volume.level),
            }
        }
        pause
    }
}

impl VolumeState {
    fn add_lead_up(&mut self, counters: Counters, level: Level) {
        self.was_normal |= level == Level::Normal;
        let interval = millis(IDLE_INTERVAL) * 9 / 10;
        let is_due = |last: &Counters| counters.at.abs_diff(last.at) >= interval;
        if self.lead_up.back().is_none_or(is_due) {
            self.lead_up.push_back(counters);
        }
        if self.lead_up.len() > LEAD_UP_SAMPLES {
            self.lead_up.pop_front();
        }
    }
}

/// Makes the records of one volume from one sample.
struct VolumeRecorder<'a> {
    recorder: &'a Recorder,
    sample: &'a HostSample,
    volume: &'a VolumeReport,
}

impl VolumeRecorder<'_> {
    fn record_level(&self, state: &mut VolumeState, change: &Transition) {
        let at = millis((change.at.duration_since(std::time::UNIX_EPOCH)).unwrap_or_default());
        let lead_up: Vec<_> = state.lead_up.drain(..).collect();
        if let Some((_, recorded)) = &mut state.incident {
            self.record_writers(recorded, true);
        }
        let cause = change.cause.map(|cause| cause.to_string());
        let because = cause.as_deref().unwrap_or("recovered");
        let message = format!("{}: {}: {because}", change.volume, change.to);
        let earlier = lead_up.iter().filter(|past| past.at < at);
        let detail = IncidentDetail::Level {
            from: change.from,
            to: change.to,
            cause,
            cause_kind: change.cause.map(|cause| cause.kind().into()),
            free_bytes: change.free_bytes,
            total_bytes: self.volume.space.total_bytes,
            at_start: !state.was_normal && state.incident.is_none(),
            lead_up: earlier.map(|past| (past.at, past.free_bytes)).collect(),
        };
        let record = self.new_record(HOST, "level", &message, detail);
        self.recorder.record(Record { at, ..record });
        if change.to == Level::Normal {
            (state.incident, state.was_normal) = (None, true);
            state.lead_up.push_back(self.counters());
        } else if state.incident.is_none() {
            // A volume with no lead-up appeared after the first sample, so its counters began at 0.
            let before = lead_up.into_iter().next().unwrap_or_default();
            let (_, recorded) = state.incident.insert((at, before));
            self.record_writers(recorded, true);
        }
    }

    fn record_progress(&self, recorded: &mut Counters) {
        let (free_bytes, evicted) = (self.volume.space.free_bytes, self.evicted_bytes());
        let evicted_bytes = evicted.saturating_sub(recorded.evicted_bytes);
        let has_run_out = free_bytes == 0 && recorded.free_bytes > 0;
        let has_moved = free_bytes.abs_diff(recorded.free_bytes) >= MIN_CHANGE_BYTES;
        if has_moved || evicted_bytes > 0 || has_run_out {
            let message = format!("{}: {} free", self.volume.path, Bytes(free_bytes));
            let detail = IncidentDetail::Space {
                free_bytes,
                evicted_bytes,
            };
            let record = self.new_record(HOST, "space", &message, detail);
            self.recorder.record(record);
            (recorded.free_bytes, recorded.evicted_bytes) = (free_bytes, evicted);
        }
        self.record_blame(recorded);
        self.record_writers(recorded, false);
    }

    fn counters(&self) -> Counters {
        let named = |tenant: &TenantUsage| Some((tenant.name.clone(), self.counters_of(tenant)?));
        Counters {
            at: now(),
            free_bytes: self.volume.space.free_bytes,
            evicted_bytes: self.evicted_bytes(),
            tenants: self.sample.tenants.iter().filter_map(named).collect(),
            blame: None,
        }
    }

    fn evicted_bytes(&self) -> u64 {
        u64::from(self.volume.holds_state) * self.sample.evicted_bytes
    }

    fn new_record(
        &self,
        tenant: &str,
        action: &str,
        message: &str,
        detail: IncidentDetail,
    ) -> Record {
        let volume = self.volume.path.to_string();
        Record::new(tenant, Kind::Incident, action, message).data(IncidentData { volume, detail })
    }
}
