//! Every limit of the daemon. An entry here puts it in `awc limits` with its configured value, and
//! gives it a series of `awc_refusals_total`. Tests check that the config and the manual have it.

pub(crate) use awc_protocol::limits::Unit;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Limit {
    /// Its config key, which is also its name.
    pub key: &'static str,
    pub unit: Unit,
    /// What it bounds.
    pub of: &'static str,
    /// What happens at it.
    pub how: &'static str,
}

impl Limit {
    /// Its key without the section, as an entry that overrides it spells it.
    pub(crate) fn name(&self) -> &'static str {
        self.key.split_once('.').map_or(self.key, |(_, name)| name)
    }
}

macro_rules! limits {
    ($($name:ident = $key:literal, $unit:ident, $of:literal, $how:literal;)*) => {
        $(pub(crate) const $name: &Limit = &Limit { key: $key, unit: Unit::$unit, of: $of, how: $how };)*
        pub(crate) const ALL: &[&Limit] = &[$($name),*];
    };
}

limits! {
    CONNECTIONS = "api.max_connections", Count,
        "connections of all tenants", "refuses the next";
    TENANT_CONNECTIONS = "api.max_connections_per_tenant", Count,
        "connections of one tenant", "refuses the next";
    REFUSED_CONNECTIONS = "api.max_refused_connections", Count,
        "connections kept only to be told no", "closes the oldest";
    READ_TIMEOUT = "api.read_timeout", Seconds,
        "time taken to send a request", "refuses it and closes";
    WRITE_TIMEOUT = "api.write_timeout", Seconds,
        "time that an answer lies unread", "closes the connection";
    REQUEST_BYTES = "api.max_request_bytes", Bytes,
        "size of a request's body", "refuses it for good";
    BUFFERED_BYTES = "api.max_buffered_bytes", Bytes,
        "request bodies in memory for all tenants", "refuses the request";
    TENANT_BUFFERED_BYTES = "api.max_buffered_bytes_per_tenant", Bytes,
        "request bodies in memory for one tenant", "refuses the request";
    TENANT_OPERATIONS = "api.max_operations_per_tenant", Count,
        "unfinished operations of one tenant", "refuses the next";
    WAITERS = "api.max_waiters", Count,
        "clients waiting for a result", "refuses the next";
    TENANT_WAITERS = "api.max_waiters_per_tenant", Count,
        "one tenant's clients waiting for a result", "refuses the next";
    KEYS = "api.max_idempotency_keys", Count,
        "idempotency keys of all tenants", "refuses a new key";
    TENANT_KEYS = "api.max_idempotency_keys_per_tenant", Count,
        "idempotency keys of one tenant", "refuses a new key";
    KEY_RETENTION = "api.idempotency_retention", Seconds,
        "age of an idempotency key", "forgets the key";
    API_RATE = "quota.api_rate_per_second", PerSecond,
        "one tenant's requests each second", "refuses the next";
    API_BURST = "quota.api_burst", Count,
        "one tenant's requests ahead of its rate", "applies the rate";

    CHECKPOINTS = "checkpoint.max_concurrent", Count,
        "running checkpoints", "refuses the next";
    FREEZE_TIMEOUT = "checkpoint.freeze_timeout_seconds", Seconds,
        "time that a checkpoint freezes its tenant", "thaws it and refuses";

    MOUNTS = "quota.max_mounts_per_host", Count,
        "mounted workspaces of all tenants", "refuses the next";
    TENANT_MOUNTS = "quota.max_mounts_per_tenant", Count,
        "mounted workspaces of one tenant", "refuses the next";
    TENANT_WORKSPACES = "quota.max_workspaces_per_tenant", Count,
        "workspaces of one tenant, mounted or not", "refuses the next";
    MOUNT_RATE = "quota.max_mount_rate_per_second", PerSecond,
        "one tenant's mounts each second", "refuses the next";
    MOUNT_BURST = "quota.max_mount_burst", Count,
        "one tenant's mounts ahead of its rate", "applies the rate";

    UPPER_BYTES = "quota.max_upper_bytes", Bytes,
        "size of one tenant's uppers", "refuses the write, or freezes the tenant";
    UPPER_INODES = "quota.max_upper_inodes", Count,
        "inodes in one tenant's uppers", "refuses the file, or freezes the tenant";

    CONCURRENCY = "governor.max_concurrency", Count,
        "running operations", "parks, then refuses";
    OPERATOR_RESERVE = "governor.operator_reserve", Count,
        "slots left free for the operator", "parks, then refuses tenants";
    MEMORY = "governor.memory_budget_bytes", Bytes,
        "memory of running operations", "parks, then refuses tenants";
    PARKED = "governor.max_waiters", Count,
        "parked operations", "refuses the next";
    TENANT_PARKED = "governor.max_waiters_per_tenant", Count,
        "parked operations of one tenant", "refuses the next";
    PARK_DEADLINE = "governor.park_deadline", Seconds,
        "time spent parked", "refuses the operation";

    METRICS_CONNECTIONS = "metrics.max_connections", Count,
        "connections to the metrics port", "closes the oldest";

    STATE_RESERVE = "state.disk_reserve_bytes", Bytes,
        "free space beside the state database", "refuses its writes";
    STATE_DEADLINE = "state.disk_guard_deadline_ms", Milliseconds,
        "wait for a turn at the state database", "refuses the operation";
    WAL_TARGET = "state.wal_target_bytes", Bytes,
        "size of the state database's log", "empties the log";
    WAL_MAX = "state.wal_max_bytes", Bytes,
        "size of a log that a reader holds", "refuses writes";

    UPLOAD_BYTES = "quota.max_upload_bytes", Bytes,
        "what one upload adds to the store", "refuses the upload";
    UPLOADS = "quota.max_upload_concurrency", Count,
        "imports and copies at once", "refuses the next";
    STORE_BYTES = "quota.max_store_bytes", Bytes,
        "one tenant's objects in the store", "refuses the upload";
    EXPORT_BYTES = "quota.max_export_bytes", Bytes,
        "size of one export", "refuses the export";
    DOWNLOADS = "quota.max_download_concurrency", Count,
        "exports, verifies and prefetches at once", "refuses the next";
    CHECKPOINT_RESERVE = "pressure.checkpoint_reserve_bytes", Bytes,
        "free space that new data must leave", "refuses mounts and uploads";

    LEASE_RENEWAL = "lease.renew_interval_seconds", Seconds,
        "time between a lease's renewals", "renews it";
    LEASE_EXPIRY = "lease.expiry_seconds", Seconds,
        "time since a lease was renewed", "lets another host take it";
    DISCONNECTED_GRACE = "lease.disconnected_grace_seconds", Seconds,
        "time that renewals fail", "warns the tenant";
    LOCAL_GRACE = "checkpoint.preserve_local_grace_seconds", Seconds,
        "time that a saved upper lies unmounted", "deletes it";

    NAME_BYTES = "import.max_name_bytes", Bytes, "length of a name", "refuses the snapshot";
    DEPTH = "import.max_depth", Count, "depth of a path", "refuses the snapshot";
    DIR_ENTRIES = "import.max_dir_entries", Count, "entries of a directory", "refuses the snapshot";
    FILE_BYTES = "import.max_file_bytes", Bytes, "size of a file", "refuses the snapshot";
    SNAPSHOT_BYTES = "import.max_snapshot_bytes", Bytes,
        "size of a snapshot's files", "refuses the snapshot";
    OBJECTS = "import.max_objects", Count, "objects in a snapshot", "refuses the snapshot";
    METADATA_BYTES = "import.max_metadata_bytes", Bytes,
        "metadata that an import holds", "refuses the snapshot";

    CACHE_BYTES = "cache.max_bytes", Bytes, "size of the cache", "evicts";
    FETCH_DEADLINE = "cache.fetch_deadline", Seconds, "time taken by a cold read", "fails it";
    FETCHES = "cache.max_remote_fetches", Count, "fetches at once", "queues the next";
    TENANT_FETCHES = "cache.max_remote_fetches_per_tenant", Count,
        "one tenant's fetches at once", "queues the next";
    PREFETCHES = "cache.max_prefetch_fetches", Count,
        "speculative fetches at once", "puts off the next";
    READ_AHEAD = "cache.max_read_ahead_bytes", Bytes,
        "memory for what was fetched ahead", "drops the oldest";
    FETCH_BYTES = "cache.max_bytes_in_flight", Bytes, "bytes being fetched", "queues the next";
    UNKNOWN_SIZE = "cache.default_size_reservation", Bytes,
        "a fetch of unknown size", "counts as this much";
    QUEUED_MISSES = "cache.max_queued_misses", Count,
        "misses waiting for their turn", "puts off the next";
    FETCH_RATE = "cache.max_fetch_bytes_per_second_per_tenant", PerSecond,
        "bytes that one tenant fetches each second", "queues the next";

    MESSAGES = "history.max_messages", Count, "events of one tenant and kind", "trims the oldest";
    IDLE_EXPIRY = "history.idle_expiry", Seconds, "time since a stream's last event", "empties it";
    INCIDENT_MESSAGES = "history.max_incident_messages", Count,
        "one tenant's records of incidents", "trims the oldest";
    INCIDENT_RETENTION = "history.incident_retention", Seconds,
        "age of an incident's record", "deletes it";
    INDEXED_OPERATIONS = "history.max_indexed_operations", Count,
        "one tenant's operations in the index", "forgets the oldest";
    OPERATION_RETENTION = "history.operation_retention", Seconds,
        "time since an operation ended", "forgets its id";
    USAGE_ROWS = "history.max_usage_rows", Count, "usage roll-ups", "deletes the oldest";
    USAGE_RETENTION = "history.usage_retention", Seconds, "age of a usage roll-up", "deletes it";
    HISTORY_BYTES = "history.max_bytes", Bytes, "size of all events", "trims the largest stream";
    PAYLOAD_BYTES = "history.max_payload_bytes", Bytes,
        "a payload that is not spilled", "leaves it out";
    QUEUED_BYTES = "history.max_queued_bytes", Bytes,
        "one lane of records that wait for the disk", "records a gap";
    SET_ASIDE_BYTES = "history.set_aside_bytes", Bytes,
        "space kept for the records of a full disk", "records a gap";
    SPILL_BYTES = "spill.max_bytes", Bytes, "size of all spilled payloads", "spills no more";
    SPILL_EXPIRY = "spill.expiry", Seconds, "age of a spilled payload", "deletes it";
    AUDIT_RECORDS = "audit.max_records_per_tenant", Count,
        "one tenant's changes in the audit trail", "trims the oldest";
    AUDIT_REFUSALS = "audit.max_refusals_per_tenant", Count,
        "one tenant's refusals in the audit trail", "trims the oldest";
    AUDIT_RETENTION = "audit.retention", Seconds, "age of an audit record", "deletes it";
    AUDIT_BYTES = "audit.max_bytes", Bytes, "size of the audit trail", "trims refusals first";

    VOLUME_RESERVE = "cache.min_free_bytes", Bytes,
        "a volume's reserve", "sets the thresholds";
    LEVEL_1 = "pressure.cache_eviction_free_bytes", Bytes, "free space", "level 1";
    LEVEL_2 = "pressure.prefetch_disabled_free_bytes", Bytes, "free space", "level 2";
    LEVEL_3 = "pressure.new_mounts_disabled_free_bytes", Bytes, "free space", "level 3";
    LEVEL_4 = "pressure.upper_writes_at_risk_free_bytes", Bytes, "free space", "level 4";
    LEVEL_5 = "pressure.emergency_free_bytes", Bytes, "free space", "level 5";
    FREE_INODES = "pressure.new_mounts_disabled_free_inodes", Count,
        "free inodes", "at least level 3";
    STALL_SOME = "pressure.prefetch_disabled_psi_some_bp", BasisPoints,
        "time with some I/O stalled", "at least level 2";
    STALL_FULL = "pressure.new_mounts_disabled_psi_full_bp", BasisPoints,
        "time with all I/O stalled", "at least level 3";

    ACCOUNTED_TENANTS = "accounting.max_tenants", Count,
        "tenants named from their cgroups", "charges _other";
    DIRTY_FILES = "accounting.max_dirty_files", Count,
        "files whose last writer is remembered", "charges _system";
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::config::Config;

    #[test]
    fn each_limit_is_a_config_key() {
        let settings = Config::parse("").unwrap().settings.get();
        for Limit { key, .. } in ALL {
            assert!(settings.iter().any(|setting| setting.key == *key), "{key}");
        }
    }

    #[test]
    fn the_manual_lists_exactly_these_limits() {
        let rows = include_str!("../../../docs/limits.md").lines();
        let listed = rows.filter_map(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0));
        let listed: BTreeSet<_> = listed.filter(|name| name.contains('.')).collect();
        assert_eq!(listed, ALL.iter().map(|limit| limit.key).collect());
    }
}
