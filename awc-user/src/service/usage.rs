//! What each tenant and each block device has read and written.

use std::{sync::Arc, time::Duration};

use awc_common::{Account, Latencies};
use awc_protocol::usage as wire;
use awc_sys::process::monotonic;

use super::{
    caller::Scope,
    error::Result,
    host::Host,
    pipeline::{Call, Context},
    rules, usage_totals,
};
use crate::disks::observe::{HotFile, Probe, ProbeState, TenantUsage};

pub(crate) async fn tenants(host: Arc<Host>, call: Call) -> Result<wire::Tenants> {
    let sample =
        |Context { ticket, scope, .. }| ticket.sampling(move || sample_tenants(&host, &scope));
    call.read(rules::TENANTS, sample).await
}

pub(crate) async fn devices(host: Arc<Host>, call: Call) -> Result<wire::Devices> {
    let sample = |Context { ticket, .. }| ticket.sampling(move || sample_devices(&host));
    call.read(rules::DEVICES, sample).await
}

/// Samples the probes, so it can block briefly.
pub(crate) fn sample_tenants(host: &Host, scope: &Scope) -> wire::Tenants {
    let (sampled_at, mut tenants) = match &host.observer {
        Some(observer) => observer.tenants(|name| scope.includes(name)),
        None => (monotonic(), Vec::new()),
    };
    let report = host.containment.report();
    for frozen in report.tenants.iter().filter(|status| status.is_frozen) {
        let name = &*frozen.tenant;
        let row = tenants.iter_mut().find(|usage| *usage.name == *name);
        row.into_iter().for_each(|usage| usage.frozen = true);
    }
    let probes = host.coverage.borrow().probes.clone();
    let mut rows: Vec<_> = tenants.iter().map(|usage| tenant(usage, &probes)).collect();
    let on_behalf = usage_totals::on_behalf(host).into_iter();
    for (name, on_behalf) in on_behalf.filter(|(name, _)| scope.includes(name)) {
        match rows.iter_mut().find(|row| row.name == name) {
            Some(row) => row.on_behalf = on_behalf,
            None => rows.push(wire::Tenant {
                name,
                usage: usage(&Account::default(), &probes),
                on_behalf,
                ..wire::Tenant::default()
            }),
        }
    }
    wire::Tenants {
        sampled_at_seconds: sampled_at.saturating_sub(host.started_at).as_secs_f64(),
        tenants: rows,
    }
}

fn tenant(tenant: &TenantUsage, probes: &[ProbeState]) -> wire::Tenant {
    let is_timed = Probe::BlockIo.is_attached(probes) && Probe::BlockLatency.is_attached(probes);
    let accounts = tenant.volumes.iter();
    let volumes = accounts.map(|(path, account)| wire::TenantVolume {
        volume: path.to_string(),
        usage: usage(account, probes),
        latency: is_timed.then(|| histogram(&account.latencies)),
    });
    wire::Tenant {
        name: tenant.name.to_string(),
        usage: usage(&tenant.total, probes),
        on_behalf: wire::OnBehalf::default(),
        frozen: tenant.frozen,
        volumes: volumes.collect(),
        hot_files: tenant.hot_files.iter().map(hot_file).collect(),
    }
}

pub(super) fn usage(account: &Account, probes: &[ProbeState]) -> wire::Usage {
    let has = |probe: Probe| probe.is_attached(probes);
    let has_io = has(Probe::BlockIo);
    wire::Usage {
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

fn hot_file(file: &HotFile) -> wire::HotFile {
    let path = file.path.as_ref();
    wire::HotFile {
        volume: file.volume.to_string(),
        inode: file.inode,
        path: path.map(|path| path.to_string_lossy().into_owned()),
        bytes: file.bytes,
        pid: file.pid,
        deleted: file.deleted,
    }
}

pub(crate) fn sample_devices(host: &Host) -> wire::Devices {
    let usage = host.observer.as_ref().map(|observer| observer.disks());
    let usage = usage.unwrap_or_default();
    let disks = usage.chunk_by(|a, b| a.disk == b.disk);
    let disks = disks.map(|ops| wire::Device {
        name: ops[0].disk.clone(),
        ops: (ops.iter())
            .map(|usage| wire::DeviceOp {
                op: usage.op.into(),
                bytes: usage.bytes,
                latency: histogram(&usage.latencies),
            })
            .collect(),
    });
    let devices = disks.collect();
    wire::Devices { devices }
}

fn histogram(latencies: &Latencies) -> wire::Histogram {
    wire::Histogram {
        counts: latencies.counts.to_vec(),
        sum_seconds: seconds(latencies.sum_ns),
    }
}

fn seconds(ns: u64) -> f64 {
    Duration::from_nanos(ns).as_secs_f64()
}
