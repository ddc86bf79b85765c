//! Reading the audit trail.

use std::sync::Arc;

use awc_protocol::history::{self as wire, Start};

use super::reading::{read_page, selection};
use crate::{
    history::{GAP, Kind, Record, rfc3339},
    service::{error::Result, host::Host, pipeline::Call, rules},
};

pub(crate) async fn page(host: Arc<Host>, call: Call, start: Start) -> Result<wire::Audit> {
    call.read(rules::AUDIT, async |context| {
        let wanted = selection(&context.scope, &Kind::AUDIT);
        let (records, place) = read_page(&host, &context, wanted, start).await?;
        let records = records.into_iter().map(describe).collect();
        Ok(wire::Audit { records, place })
    })
    .await
}

fn describe(record: Record) -> wire::AuditRecord {
    let mut facts: wire::AuditRecord = serde_json::from_str(&record.data).unwrap_or_default();
    if record.action == GAP {
        [facts.principal, facts.decision, facts.outcome] =
            ["awcd", "unknown", "LOST"].map(Into::into);
    }
    wire::AuditRecord {
        cursor: record.seq,
        at: rfc3339(record.at),
        tenant: record.tenant,
        action: record.action,
        operation: record.operation,
        message: record.message,
        ..facts
    }
}
