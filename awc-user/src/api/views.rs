//! Builds the API's documents from what the daemon has measured.

use std::time::Duration;

use awc_common::{Account, Latencies};

use super::{Host, caller::Scope, model};
use crate::{
    disks::{
        observe::{HotFile, Probe, ProbeState, TenantUsage},
        pressure::{Cause, Report, Transition, VolumeReport},
    },
    state::{self, State},
};
use awc_sys::process::monotonic;

pub(super) fn status(host: &Host, report: &Report, scope: &Scope) -> model::Status {
    let now = monotonic();
    let coverage = host.coverage.borrow();
    let probe = |state: &ProbeState| model::Probe {
        name: state.name.into(),
        attached: state.error.is_none(),
        measures: state.measures.into(),
        error: state.error.clone(),
    };
    let silent = report.silent.iter().map(|path| {
        format!("{path} has no level: it has never answered statvfs; check its device or server, and that awcd may open it")
    });
    // It may quote the config.
    let reload_warning = host
        .reload_warning
        .lock()
        .clone()
        .filter(|_| matches!(scope, Scope::All));
    let journal = host.journal.borrow();
    model::Status {
        state: report.level().into(),
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_seconds: (now - host.started_at).as_secs(),
        metrics_address: host.metrics_address.to_string(),
        volumes: report
            .volumes
            .iter()
            .map(|report| volume(host, report, now))
            .collect(),
        probes: coverage.probes.iter().map(probe).collect(),
        transitions: journal
            .latest
            .iter()
            .map(|change| transition(change, scope))
            .collect(),
        warnings: (coverage.warnings.iter().cloned().chain(silent))
            .chain(reload_warning)
            .collect(),
        containment: super::containment::overview(&host.containment.report(), scope),
        database: database(&host.state, now),
    }
}

pub(super) fn database(state: &State, now: Duration) -> model::Database {
    let health = state.health();
    let guard = health.guard.as_ref();
    let policy = health.policy.as_ref();
    model::Database {
        state: health.condition.label().into(),
        error: health.problem(),
        path: state.path().to_string_lossy().into(),
        schema_version: health.schema_version,
        bytes: health.bytes,
        wal_bytes: health.wal_bytes,
        reading_age_seconds: now.saturating_sub(health.read_at).as_secs_f64(),
        guard: policy.map(|policy| model::Guard {
            reserve_bytes: policy.reserve_bytes().value,
            reserve_source: state::source(policy.reserve_bytes().source),
            deadline_ms: policy.deadline_ms().value,
            deadline_source: state::source(policy.deadline_ms().source),
            lock_dir: policy.lock_dir().value.to_string_lossy().into(),
            device: guard.map(|guard| guard.volume),
            probe_path: guard.map(|guard| guard.probe_path.to_string_lossy().into()),
            available_bytes: health.available_bytes(),
            refusals: guard.map_or(0, |guard| guard.refusals),
        }),
    }
}

pub(super) fn volume(host: &Host, report: &VolumeReport, now: Duration) -> model::Volume {
    let VolumeReport {
        space, thresholds, ..
    } = report;
    let next = thresholds.next_above(report.level, space.free_bytes);
    let forecast = next
        .zip(report.fill_rate)
        .map(|((next_state, bytes), rate)| model::Forecast {
            next_state: next_state.into(),
            seconds: bytes as f64 / rate as f64,
            bytes_per_second: rate,
        });
    let stalls = report.stalls.iter().map(|stall| model::Stall {
        source: stall.source.label().into(),
        some: stall.some.ratio(),
        full: stall.full.ratio(),
    });
    model::Volume {
        path: report.path.to_string(),
        filesystem: report.filesystem.clone(),
        devices: report.disks.clone(),
        holds_state: report.holds_state,
        state: report.level.into(),
        cause: report.cause.map(cause),
        free_bytes: space.free_bytes,
        total_bytes: space.total_bytes,
        free_inodes: space.inodes.map(|inodes| inodes.free),
        total_inodes: space.inodes.map(|inodes| inodes.total),
        reading_age_seconds: now.saturating_sub(report.read_at).as_secs_f64(),
        reserve_bytes: thresholds.reserve,
        thresholds_bytes: thresholds.bytes,
        stall: stalls.collect(),
        forecast,
        missing_bytes: thresholds.bytes[0]
            .saturating_add(1)
            .saturating_sub(space.free_bytes),
        reclaimable_bytes: match report.holds_state {
            true => host.repository.status().cache.reclaimable_bytes(),
            false => 0,
        },
        notes: report.notes.clone(),
    }
}

fn cause(cause: Cause) -> model::Cause {
    model::Cause {
        kind: cause.kind().into(),
        message: cause.to_string(),
    }
}

fn transition(transition: &Transition, scope: &Scope) -> model::Transition {
    let writers = transition
        .top_writers
        .iter()
        .filter(|(name, _)| scope.includes(name));
    let writers = writers.map(|(name, bytes)| model::Writer {
        tenant: name.to_string(),
        bytes: *bytes,
    });
    let recovered = || model::Cause {
        kind: "recovered".into(),
        message: "nothing calls for a higher level any more".into(),
    };
    model::Transition {
        at: humantime::format_rfc3339_millis(transition.at).to_string(),
        volume: transition.volume.to_string(),
        from: transition.from.into(),
        to: transition.to.into(),
        cause: transition.cause.map_or_else(recovered, cause),
        free_bytes: transition.free_bytes,
        top_writers: writers.collect(),
    }
}

/// Samples the probes, so it can block briefly.
pub(super) fn tenants(host: &Host, scope: &Scope) -> model::Tenants {
    let (sampled_at, mut tenants) = match &host.observer {
        Some(observer) => observer.tenants(|name| scope.includes(name)),
        None => (monotonic(), Vec::new()),
    };
    let report = host.containment.report();
    for held in report.tenants.iter().filter(|standing| standing.is_frozen) {
        let row = tenants
            .iter_mut()
            .find(|usage| *usage.name == *held.tenant.as_str());
        row.into_iter().for_each(|usage| usage.frozen = true);
    }
    let probes = host.coverage.borrow().probes.clone();
    let mut rows: Vec<_> = tenants.iter().map(|usage| tenant(usage, &probes)).collect();
    let on_behalf = super::history::readings::on_behalf(host).into_iter();
    for (name, on_behalf) in on_behalf.filter(|(name, _)| scope.includes(name)) {
        match rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.on_behalf = on_behalf,
            None => rows.push(model::Tenant {
                name,
                usage: usage(&Account::default(), &probes),
                on_behalf,
                ..model::Tenant::default()
            }),
        }
    }
    model::Tenants {
        sampled_at_seconds: sampled_at.saturating_sub(host.started_at).as_secs_f64(),
        tenants: rows,
    }
}

fn tenant(tenant: &TenantUsage, probes: &[ProbeState]) -> model::Tenant {
    let is_timed = Probe::BlockIo.is_attached(probes) && Probe::BlockLatency.is_attached(probes);
    let volumes = tenant
        .volumes
        .iter()
        .map(|(path, account)| model::TenantVolume {
            volume: path.to_string(),
            usage: usage(account, probes),
            latency: is_timed.then(|| histogram(&account.latencies)),
        });
    model::Tenant {
        name: tenant.name.to_string(),
        usage: usage(&tenant.total, probes),
        on_behalf: model::OnBehalf::default(),
        frozen: tenant.frozen,
        volumes: volumes.collect(),
        hot_files: tenant.hot_files.iter().map(hot_file).collect(),
    }
}

pub(super) fn usage(account: &Account, probes: &[ProbeState]) -> model::Usage {
    let has = |probe: Probe| probe.is_attached(probes);
    let has_io = has(Probe::BlockIo);
    model::Usage {
        dirtied_bytes: has(Probe::DirtyPages).then_some(account.dirtied),
        // Without the owners of pages, all writeback would seem to be the system's.
        written_bytes: (has_io && has(Probe::DirtyPages)).then_some(account.written),
        direct_bytes: has_io.then_some(account.direct),
        read_bytes: has_io.then_some(account.read),
        allocated_bytes: (has(Probe::Ext4Allocation) || has(Probe::XfsAllocation))
            .then_some(account.allocated),
        read_ops: has_io.then_some(account.read_ops),
        write_ops: (has_io && has(Probe::DirtyPages)).then_some(account.write_ops),
        stall_seconds: has(Probe::IoWait).then(|| seconds(account.wait_ns)),
    }
}

fn hot_file(file: &HotFile) -> model::HotFile {
    model::HotFile {
        volume: file.volume.to_string(),
        inode: file.inode,
        path: file
            .path
            .as_ref()
            .map(|path| path.to_string_lossy().into_owned()),
        bytes: file.bytes,
        pid: file.pid,
        deleted: file.deleted,
    }
}

pub(super) fn devices(host: &Host) -> model::Devices {
    let usage = host
        .observer
        .as_ref()
        .map(|observer| observer.disks())
        .unwrap_or_default();
    let disks = usage
        .chunk_by(|a, b| a.disk == b.disk)
        .map(|ops| model::Device {
            name: ops[0].disk.clone(),
            ops: (ops.iter())
                .map(|usage| model::DeviceOp {
                    op: usage.op.into(),
                    bytes: usage.bytes,
                    latency: histogram(&usage.latencies),
                })
                .collect(),
        });
    model::Devices {
        devices: disks.collect(),
    }
}

fn histogram(latencies: &Latencies) -> model::Histogram {
    model::Histogram {
        counts: latencies.counts.to_vec(),
        sum_seconds: seconds(latencies.sum_ns),
    }
}

fn seconds(ns: u64) -> f64 {
    Duration::from_nanos(ns).as_secs_f64()
}
