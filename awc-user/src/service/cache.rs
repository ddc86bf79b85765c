//! The cache's status, prefetch and pins.

use std::sync::Arc;

use awc_protocol::{cache as wire, snapshots::BlockTotals};
use awc_snapshot::SnapshotId;

use super::{
    caller::Scope,
    error::Result,
    host::Host,
    pipeline::{Call, Changed, Context, Subject},
    rules,
};
use crate::storage::{
    cache::{Segment, TenantStatus, Usage},
    repository::{SnapshotPart, Status},
};

pub(crate) async fn show(host: Arc<Host>, call: Call) -> Result<wire::Cache> {
    let show = async |context: Context| Ok(status(&host, &context.scope));
    call.read(rules::SHOW_CACHE, show).await
}

fn status(host: &Host, scope: &Scope) -> wire::Cache {
    let status = host.repository.status();
    let cache = &status.cache;
    // A cause can name another tenant's directory, so only the operator sees it.
    let problems = [
        ("nothing is being cached", &cache.scan_error),
        ("the index is not being saved", &cache.index_error),
    ];
    let warnings = problems.into_iter().filter_map(|(problem, cause)| {
        let cause = cause.as_ref()?;
        Some(match scope {
            Scope::All => format!("{problem}: {cause}"),
            Scope::Only(_) => problem.into(),
        })
    });
    let shown = (cache.tenants.iter()).filter(|own| scope.includes(own.tenant.as_str()));
    wire::Cache {
        max_bytes: host.config.repository.cache.max_bytes,
        reconciled: cache.reconciled,
        warnings: warnings.collect(),
        tenants: shown.map(|own| tenant(own, &status)).collect(),
    }
}

pub(crate) fn tenant(own: &TenantStatus, status: &Status) -> wire::TenantCache {
    let counters = own.counters;
    let stored = status.store_written_bytes.get(&own.tenant);
    let pins = own.pins.iter().map(|pin| wire::Pin {
        name: pin.name.clone(),
        bytes: pin.size.bytes,
    });
    wire::TenantCache {
        name: own.tenant.to_string(),
        allocated_bytes: own.allocated_bytes,
        segments: Segment::ALL
            .map(|segment| (segment.label().into(), own.segment(segment).bytes))
            .into(),
        quarantined_bytes: own.quarantined_bytes,
        pins: pins.collect(),
        hits: counters.memory_hits + counters.disk_hits,
        misses: counters.misses,
        failed_reads: counters.failed_reads,
        corrupt_objects: counters.corrupt,
        fetched_bytes: counters.fetched.bytes,
        evicted_bytes: counters.evicted.bytes,
        cache_written_bytes: counters.written_bytes,
        store_written_bytes: stored.copied().unwrap_or(0),
    }
}

pub(crate) async fn prefetch(
    host: Arc<Host>,
    call: Call,
    part: wire::Part,
) -> Changed<BlockTotals> {
    call.change(rules::PREFETCH, subject(&part), async move |context| {
        let (tenant, progress) = (context.tenant()?, context.ticket.progress());
        context.ticket.leave_slot();
        let prefetch = host.repository.prefetch(&tenant, part.into(), progress);
        Ok(covered(prefetch.await?))
    })
    .await
}

pub(crate) async fn pin(host: Arc<Host>, call: Call, part: wire::Part) -> Changed<BlockTotals> {
    call.change(rules::PIN, subject(&part), async move |context| {
        let tenant = context.tenant()?;
        context.ticket.leave_slot();
        Ok(covered(host.repository.pin(&tenant, part.into()).await?))
    })
    .await
}

/// `part` must be spelled as it was when it was pinned.
pub(crate) async fn unpin(
    host: Arc<Host>,
    call: Call,
    part: wire::Part,
) -> Changed<wire::Unpinned> {
    call.change(rules::UNPIN, subject(&part), async move |context| {
        let pin = SnapshotPart::from(part).pin_name();
        host.repository.unpin(&context.tenant()?, &pin).await?;
        Ok(wire::Unpinned { pin })
    })
    .await
}

fn subject(part: &wire::Part) -> Subject {
    Subject::named(&part.snapshot).with(part)
}

fn covered((id, size): (SnapshotId, Usage)) -> BlockTotals {
    BlockTotals {
        snapshot: id.to_string(),
        blocks: size.objects,
        bytes: size.bytes,
    }
}

impl From<wire::Part> for SnapshotPart {
    fn from(wire::Part { snapshot, path }: wire::Part) -> Self {
        Self { snapshot, path }
    }
}
