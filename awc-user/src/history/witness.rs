//! Gathers the evidence of an incident: the time from when a volume leaves `NORMAL` until it is back.
//!
//! Levels and free space are the host's records. What a tenant wrote is a record of that tenant's, so
//! that no other reads it and it goes when the tenant does.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    HOST, Kind, Record, Recorder,
    record::{millis, now},
};
use crate::disks::{
    observe::{TenantUsage, bytes_put},
    pressure::{Level, Report, Transition, VolumeReport},
};
use awc_text::Bytes;

/// Between looks while all is calm, and at most during an incident.
const CALM: Duration = Duration::from_mins(1);
/// How many calm looks are the lead-up to an incident.
const LEAD_UP: usize = 5;
/// A smaller change is not recorded. Otherwise the daemon's own commit would call for the next.
const NOTABLE_BYTES: u64 = 1 << 20;
const WRITERS: usize = 5;
const FILES: usize = 5;

/// What the daemon knows at one moment.
pub(crate) struct Sight {
    pub report: Arc<Report>,
    pub tenants: Vec<TenantUsage>,
    /// From the cache, since the start.
    pub evicted_bytes: u64,
}

/// The data of a record of kind `incident`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Evidence {
    pub volume: String,
    #[serde(flatten)]
    pub fact: Fact,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Fact {
    Level {
        from: Level,
        to: Level,
        cause: Option<String>,
        free_bytes: u64,
        total_bytes: u64,
        /// The daemon has started, and has never seen the volume at `from`.
        at_start: bool,
        /// Times in milliseconds since 1970, each with the free bytes then.
        lead_up: Vec<(u64, u64)>,
    },
    Space {
        free_bytes: u64,
        /// Since the last record, as is a writer's figure.
        evicted_bytes: u64,
    },
    Writer {
        bytes: u64,
        files: Vec<WrittenFile>,
    },
}

/// A file that a tenant was writing during an incident.
#[derive(Serialize, Deserialize)]
pub(crate) struct WrittenFile {
    pub path: Option<String>,
    pub inode: u64,
    /// The most that was written to the file in one minute.
    pub bytes: u64,
    pub pid: u32,
    pub deleted: bool,
}

/// A volume's counters at one time.
#[derive(Clone, Default)]
struct Mark {
    at: u64,
    free_bytes: u64,
    evicted_bytes: u64,
    put: BTreeMap<Arc<str>, u64>,
}

#[derive(Default)]
struct Watch {
    was_calm: bool,
    lead_up: VecDeque<Mark>,
    /// When the incident began, and the counters as far as they have been recorded.
    incident: Option<(u64, Mark)>,
}

pub(crate) struct Witness {
    recorder: Recorder,
    volumes: BTreeMap<Arc<str>, Watch>,
}

impl Witness {
    pub(crate) fn new(recorder: Recorder) -> Self {
        let volumes = BTreeMap::new();
        Self { recorder, volumes }
    }

    /// Records `changes`, and whatever else has happened to a volume that is in trouble. Returns the
    /// time until the next look, which grows with an incident's age.
    pub(crate) fn look(&mut self, sight: &Sight, changes: &[Transition]) -> Duration {
        let volumes = &sight.report.volumes;
        let is_watched = |path: &Arc<str>| volumes.iter().any(|volume| volume.path == *path);
        self.volumes.retain(|path, _| is_watched(path));
        let mut pause = CALM;
        for volume in volumes {
            let watch = self.volumes.entry(volume.path.clone()).or_default();
            let scene = Scene {
                recorder: &self.recorder,
                sight,
                volume,
            };
            (changes.iter().filter(|change| change.volume == volume.path))
                .for_each(|change| scene.change(watch, change));
            match &mut watch.incident {
                Some((began, recorded)) => {
                    scene.progress(recorded);
                    let age = Duration::from_millis(now().saturating_sub(*began));
                    pause = pause.min((age / 20).max(Duration::from_secs(1)));
                }
                None => watch.note(scene.mark(), volume.level),
            }
        }
        pause
    }
}

impl Watch {
    fn note(&mut self, mark: Mark, level: Level) {
        self.was_calm |= level == Level::Normal;
        let is_due = |last: &Mark| mark.at.abs_diff(last.at) >= millis(CALM) * 9 / 10;
        if self.lead_up.back().is_none_or(is_due) {
            self.lead_up.push_back(mark);
        }
        if self.lead_up.len() > LEAD_UP {
            self.lead_up.pop_front();
        }
    }
}

/// One volume, as it is now.
struct Scene<'a> {
    recorder: &'a Recorder,
    sight: &'a Sight,
    volume: &'a VolumeReport,
}

impl Scene<'_> {
    fn change(&self, watch: &mut Watch, change: &Transition) {
        let at = millis((change.at.duration_since(std::time::UNIX_EPOCH)).unwrap_or_default());
        let lead_up: Vec<_> = watch.lead_up.drain(..).collect();
        if let Some((_, recorded)) = &mut watch.incident {
            self.writers(recorded, 1);
        }
        let cause = change.cause.map(|cause| cause.to_string());
        let because = cause.as_deref().unwrap_or("recovered");
        let message = format!("{}: {}: {because}", change.volume, change.to);
        let fact = Fact::Level {
            from: change.from,
            to: change.to,
            cause,
            free_bytes: change.free_bytes,
            total_bytes: self.volume.space.total_bytes,
            at_start: !watch.was_calm && watch.incident.is_none(),
            lead_up: (lead_up.iter().filter(|mark| mark.at < at))
                .map(|mark| (mark.at, mark.free_bytes))
                .collect(),
        };
        let record = self.record(HOST, "level", &message, fact);
        self.recorder.record(Record { at, ..record });
        if change.to == Level::Normal {
            (watch.incident, watch.was_calm) = (None, true);
            watch.lead_up.push_back(self.mark());
        } else if watch.incident.is_none() {
            // With no lead-up, the volume is newer than the daemon's first look.
            let before = lead_up.into_iter().next().unwrap_or_default();
            let (_, recorded) = watch.incident.insert((at, before));
            self.writers(recorded, 1);
        }
    }

    fn progress(&self, recorded: &mut Mark) {
        let (free_bytes, evicted) = (self.volume.space.free_bytes, self.evicted_bytes());
        let evicted_bytes = evicted.saturating_sub(recorded.evicted_bytes);
        let has_run_out = free_bytes == 0 && recorded.free_bytes > 0;
        let has_moved = free_bytes.abs_diff(recorded.free_bytes) >= NOTABLE_BYTES;
        if has_moved || evicted_bytes > 0 || has_run_out {
            let message = format!("{}: {} free", self.volume.path, Bytes(free_bytes));
            let fact = Fact::Space {
                free_bytes,
                evicted_bytes,
            };
            (self.recorder).record(self.record(HOST, "space", &message, fact));
            (recorded.free_bytes, recorded.evicted_bytes) = (free_bytes, evicted);
        }
        self.writers(recorded, NOTABLE_BYTES);
    }

    /// Records those who have put most on the volume since they were last recorded.
    fn writers(&self, recorded: &mut Mark, least: u64) {
        let gain = |tenant| {
            let put = self.put(tenant)?;
            let gain = put.saturating_sub(*recorded.put.get(&tenant.name).unwrap_or(&0));
            (gain >= least).then_some((tenant, put, gain))
        };
        let mut writers: Vec<_> = self.sight.tenants.iter().filter_map(gain).collect();
        writers.sort_by_key(|&(.., gain)| Reverse(gain));
        for (tenant, put, bytes) in writers.into_iter().take(WRITERS) {
            let files = (tenant.hot_files.iter()).filter(|file| file.volume == self.volume.path);
            let files = files.take(FILES).map(|file| WrittenFile {
                path: (file.path.as_ref()).map(|path| path.to_string_lossy().into()),
                inode: file.inode,
                bytes: file.bytes,
                pid: file.pid,
                deleted: file.deleted,
            });
            let message = format!("{}: wrote {}", self.volume.path, Bytes(bytes));
            let files = files.collect();
            let record = self.record(
                &tenant.name,
                "wrote",
                &message,
                Fact::Writer { bytes, files },
            );
            self.recorder.record(record);
            recorded.put.insert(tenant.name.clone(), put);
        }
        if recorded.put.len() > self.sight.tenants.len() {
            let tenants = &self.sight.tenants;
            (recorded.put).retain(|name, _| tenants.iter().any(|tenant| tenant.name == *name));
        }
    }

    fn mark(&self) -> Mark {
        let tenants = self.sight.tenants.iter();
        let put = tenants.filter_map(|tenant| Some((tenant.name.clone(), self.put(tenant)?)));
        Mark {
            at: now(),
            free_bytes: self.volume.space.free_bytes,
            evicted_bytes: self.evicted_bytes(),
            put: put.collect(),
        }
    }

    fn put(&self, tenant: &TenantUsage) -> Option<u64> {
        let mut volumes = tenant.volumes.iter();
        let (_, account) = volumes.find(|(path, _)| *path == self.volume.path)?;
        Some(bytes_put(account))
    }

    fn evicted_bytes(&self) -> u64 {
        u64::from(self.volume.holds_state) * self.sight.evicted_bytes
    }

    fn record(&self, tenant: &str, action: &str, message: &str, fact: Fact) -> Record {
        let volume = self.volume.path.to_string();
        Record::new(tenant, Kind::Incident, action, message).data(Evidence { volume, fact })
    }
}
