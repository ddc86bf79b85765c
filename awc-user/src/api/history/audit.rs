//! Reading the audit trail.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Query, State},
};

use super::{Start, consult, model, selection};
use crate::{
    api::{Host, admission::Ticket, caller::Scope, error::ApiError},
    history::{GAP, Kind, Record, rfc3339},
};

/// A page of the audit trail.
#[utoipa::path(get, path = "/v1/audit", params(Start), responses((status = OK, body = model::Audit)))]
pub(super) async fn audit(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Query(start): Query<Start>,
) -> Result<Json<model::Audit>, ApiError> {
    let wanted = selection(&scope, &Kind::AUDIT);
    let read = consult(&host, &ticket, move |_, all| {
        all.page(&wanted, start.cursor())
    });
    let page = read.await?;
    Ok(Json(model::Audit {
        place: start.place(&page),
        records: page.records.into_iter().map(describe).collect(),
    }))
}

fn describe(record: Record) -> model::AuditRecord {
    let mut facts: model::AuditRecord = serde_json::from_str(&record.data).unwrap_or_default();
    if record.action == GAP {
        [facts.principal, facts.decision, facts.outcome] =
            ["awcd", "unknown", "LOST"].map(Into::into);
    }
    model::AuditRecord {
        cursor: record.seq,
        at: rfc3339(record.at),
        tenant: record.tenant,
        action: record.action,
        operation: record.operation,
        message: record.message,
        ..facts
    }
}
