//! The documents that the API returns. `awc --json` prints them as they are,
//! so a field, once released, keeps its name and meaning.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Number, Value};
use utoipa::ToSchema;

use crate::{pressure::Level, quota::Unit};

/// The ladder of every watched volume, and the state of the probes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Status {
    /// The worst level of any volume.
    pub state: Level,
    pub version: String,
    pub uptime_seconds: u64,
    /// Where the Prometheus exporter listens.
    pub metrics_address: String,
    pub volumes: Vec<Volume>,
    pub probes: Vec<Probe>,
    /// The latest changes of level, oldest first.
    pub transitions: Vec<Transition>,
    /// What the daemon cannot see or do on this host, each with its fix.
    pub warnings: Vec<String>,
    #[serde(default)]
    pub database: Database,
    #[serde(default)]
    pub containment: super::containment::Overview,
}

/// The daemon's own database, as it was when last looked at.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Database {
    /// `opening`, `ready`, `refusing` (it can be read but not written) or `unavailable`.
    pub state: String,
    /// Why it is not ready.
    pub error: Option<String>,
    pub path: String,
    pub schema_version: Option<usize>,
    pub bytes: Option<u64>,
    pub wal_bytes: Option<u64>,
    /// How long ago this was read. It grows while the disk hangs.
    pub reading_age_seconds: f64,
    /// Null until the state volume's size is known.
    pub guard: Option<Guard>,
}

/// What admits writes to the database.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Guard {
    pub reserve_bytes: u64,
    /// `config`, `default` or the name of an environment variable.
    pub reserve_source: String,
    pub deadline_ms: u64,
    pub deadline_source: String,
    pub lock_dir: String,
    /// The volume's device number. Null, like the next two, unless the database is open.
    pub device: Option<u64>,
    pub probe_path: Option<String>,
    pub available_bytes: Option<u64>,
    /// Writes refused for lack of space since it was opened.
    pub refusals: u64,
}

/// How to compact the database.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Compact {
    /// Empty the log but do not rebuild the database. This works below the reserve.
    pub checkpoint_only: bool,
}

/// The database and its log together, before and after compacting.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Compacted {
    pub bytes_before: u64,
    pub bytes_after: u64,
    /// False if a reader kept the log from being emptied.
    pub log_emptied: bool,
}

/// Every limit in force.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Limits {
    pub limits: Vec<Limit>,
}

/// One limit, or its value for one volume or tenant.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Limit {
    /// The config key.
    pub key: String,
    /// The volume or tenant that this value is for, where it is not for all.
    pub applies_to: Option<String>,
    /// Null if it is unset.
    #[schema(value_type = Option<f64>)]
    pub value: Option<Number>,
    pub unit: Unit,
    /// `config`, `default`, an environment variable, or `RLIMIT_NOFILE`.
    pub source: String,
    /// What is measured against it now. For a limit on each tenant, that is the caller's use,
    /// and for the operator the greatest. Null where nothing is measured.
    pub used: Option<u64>,
    /// False only where this host cannot enforce it.
    pub enforced: bool,
    /// What it bounds.
    pub of: String,
    /// What happens at it, or why this host cannot enforce it.
    pub how: String,
}

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub(crate) struct Failure {
    pub error: Problem,
}

/// What went wrong. The fields from `limit` to `key` are present if a limit was reached.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub(crate) struct Problem {
    pub code: &'static str,
    /// `capacity`, `structural` or `other`.
    pub class: &'static str,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub value: Option<Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>)]
    pub observed: Option<Number>,
    /// The config key or environment variable that changes the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The same as the `Retry-After` header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u64>,
    /// Figures that are particular to one error.
    #[serde(flatten)]
    #[schema(ignore)]
    pub details: Map<String, Value>,
}

/// One watched filesystem.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Volume {
    /// Its mount point.
    pub path: String,
    pub filesystem: String,
    /// The block devices beneath it, through partitions and device-mapper.
    pub devices: Vec<String>,
    /// Whether the daemon's state directory is here.
    pub holds_state: bool,
    pub state: Level,
    /// Why it is at this level. Null at `NORMAL`.
    pub cause: Option<Cause>,
    /// Bytes available to unprivileged users.
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// Null where the filesystem has no fixed number of inodes.
    pub free_inodes: Option<u64>,
    pub total_inodes: Option<u64>,
    /// How long ago the filesystem last answered `statvfs`.
    pub reading_age_seconds: f64,
    pub reserve_bytes: u64,
    /// Free bytes at or below which levels 1 to 5 begin.
    pub thresholds_bytes: [u64; 5],
    /// The stall inputs that are present.
    pub stall: Vec<Stall>,
    /// Null unless free space is falling and there is a level left to reach.
    pub forecast: Option<Forecast>,
    /// Bytes to free before free space allows `NORMAL`.
    pub missing_bytes: u64,
    /// The part of `missing_bytes` that the daemon could free by itself.
    pub reclaimable_bytes: u64,
    /// Escalators that are off for want of an input, and other things to know.
    pub notes: Vec<String>,
}

/// What put a volume at its level.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Cause {
    /// `free_bytes`, `free_inodes`, `stall_some`, `stall_full` or `recovered`.
    pub kind: String,
    pub message: String,
}

/// The share of the last ten seconds spent stalled, from 0 to 1.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Stall {
    /// `ebpf` or `psi`.
    pub source: String,
    pub some: f64,
    pub full: f64,
}

/// When the next level is reached if free space keeps falling at this rate.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Forecast {
    pub next_state: Level,
    pub seconds: f64,
    pub bytes_per_second: u64,
}

/// One eBPF probe.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Probe {
    pub name: String,
    pub attached: bool,
    pub measures: String,
    /// Why it is not attached, with the fix.
    pub error: Option<String>,
}

/// A change of level.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Transition {
    /// RFC 3339, in UTC, with milliseconds.
    pub at: String,
    pub volume: String,
    pub from: Level,
    pub to: Level,
    pub cause: Cause,
    pub free_bytes: u64,
    /// Who had written most to the volume in the ten seconds before, largest first.
    pub top_writers: Vec<Writer>,
}

/// A tenant, and about how much it wrote or allocated on one volume lately.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Writer {
    pub tenant: String,
    pub bytes: u64,
}

/// Who reads and writes what. A caller other than root sees only its own tenant.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Tenants {
    /// When the counters were read, in seconds since the daemon started. Divide by
    /// differences of this to get rates.
    pub sampled_at_seconds: f64,
    pub tenants: Vec<Tenant>,
}

/// One tenant's use of all watched volumes since the daemon started.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Tenant {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
    #[serde(flatten)]
    pub on_behalf: OnBehalf,
    /// Whether containment has frozen it, or all of its cgroups are frozen by something else.
    pub frozen: bool,
    pub volumes: Vec<TenantVolume>,
    /// The files it wrote most in the last minute, largest first.
    pub hot_files: Vec<HotFile>,
}

/// What the daemon wrote for a tenant. The tenant's other counters leave it out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub(crate) struct OnBehalf {
    pub cache_written_bytes: u64,
    pub store_written_bytes: u64,
}

/// One tenant's use of one volume.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct TenantVolume {
    pub volume: String,
    #[serde(flatten)]
    pub usage: Usage,
    pub latency: Option<Histogram>,
}

/// Counters that only grow. One whose probe is not attached is null, never zero.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Usage {
    /// Entered the page cache.
    pub dirtied_bytes: Option<u64>,
    /// Sent to the device, direct I/O included.
    pub written_bytes: Option<u64>,
    /// The part of `written_bytes` that bypassed the page cache.
    pub direct_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    /// Taken without passing through the page cache, as by `fallocate`.
    pub allocated_bytes: Option<u64>,
    pub read_ops: Option<u64>,
    pub write_ops: Option<u64>,
    /// Time its threads spent waiting for I/O, added up.
    pub stall_seconds: Option<f64>,
}

/// A file that is being written.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct HotFile {
    pub volume: String,
    pub inode: u64,
    /// Null if the kernel had no name for it. A very long one starts with `...`.
    pub path: Option<String>,
    /// Written in the last minute, to within 68 KiB for each CPU.
    pub bytes: u64,
    /// The process that wrote it.
    pub pid: u32,
    /// Unlinked. While a process holds it open it still takes space.
    pub deleted: bool,
}

/// Latencies, counted in buckets that do not overlap.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Histogram {
    /// `counts[i]` is the requests that took under `16 << i` microseconds and are in
    /// no earlier bucket. The last bucket has no upper bound.
    pub counts: Vec<u64>,
    pub sum_seconds: f64,
}

/// The block devices that have done I/O since the daemon started.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Devices {
    pub devices: Vec<Device>,
}

/// One disk, or one device-mapper or md device.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Device {
    pub name: String,
    pub ops: Vec<DeviceOp>,
}

/// A device's completed requests of one kind.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct DeviceOp {
    /// `read`, `write`, `flush` or `discard`.
    pub op: String,
    pub bytes: u64,
    pub latency: Histogram,
}
