//! What the operations on the history share: cursors, and reading on a blocking thread.

use std::sync::Arc;

use awc_protocol::history::{self as wire, Start};

use crate::{
    history::{History, Kind, Record, Selection, now, rfc3339, spill_expiry},
    service::{
        caller::Scope,
        error::{Code, Error, Result},
        host::Host,
        pipeline::Context,
    },
    state,
};

/// Reads one page of records, and says where it ends.
pub(super) async fn read_page(
    host: &Arc<Host>,
    context: &Context,
    wanted: Selection,
    start: Start,
) -> Result<(Vec<Record>, wire::PageEnd)> {
    let since = start.since_seconds.map_or(0, |seconds| ago(seconds) * 1000);
    // SQLite's integers are signed.
    let cursor = start.after.unwrap_or(since).min(u64::MAX >> 1);
    let page = read_history(host, context, move |_, all| all.page(&wanted, cursor)).await?;
    let place = wire::PageEnd {
        next: page.next,
        more: page.has_more,
        // Only a reader with a cursor can have fallen behind.
        missed: page.missed && start.after.is_some(),
    };
    Ok((page.records, place))
}

/// The time so many seconds ago, in milliseconds since 1970.
pub(super) fn ago(seconds: u64) -> u64 {
    now().saturating_sub(seconds.saturating_mul(1000))
}

pub(super) fn selection(scope: &Scope, kinds: &[Kind]) -> Selection {
    Selection {
        tenants: match scope {
            Scope::All => None,
            Scope::Only(names) => Some(names.clone()),
        },
        kinds: kinds.into(),
    }
}

/// Runs `work` on a blocking thread, once the history is open.
pub(in crate::service) async fn read_history<T: Send + 'static>(
    host: &Arc<Host>,
    context: &Context,
    work: impl FnOnce(&Host, &History) -> awc_sqlite_guard::Result<T> + Send + 'static,
) -> Result<T> {
    ready(host).await?;
    let own = host.clone();
    let ticket = context.ticket.clone();
    let outcome = ticket.blocking(move || work(&own, &own.history));
    outcome.await?.map_err(|error| failure(host, &error))
}

pub(super) async fn ready(host: &Host) -> Result<()> {
    let late = "the history is not open yet: the state volume does not answer; see `awc status`";
    (host.history.is_open().await.then_some(())).ok_or_else(|| Code::Unavailable.error(late))
}

pub(super) fn failure(host: &Host, error: &awc_sqlite_guard::Error) -> Error {
    match state::Error::from_guard(error, host.state.health().policy.as_ref()) {
        state::Error::Refused(refusal) => refusal.into(),
        state::Error::Unavailable { .. } => Code::Unavailable.error(format!(
            "cannot use the history: {error}; the daemon's log names the file, and deleting a damaged one starts it afresh"
        )),
    }
}

pub(super) fn stopping() -> Error {
    Code::Unavailable.error("awcd is stopping; ask again once it is back")
}

/// A reference to a spilled payload is left out once the payload has expired.
pub(super) fn payload_of(record: &Record) -> wire::Payload {
    let spilled = record.spill.as_ref().and_then(|id| {
        Some(wire::Spilled {
            expires_at: rfc3339(spill_expiry(id).filter(|&at| at > now())?),
            id: format!("{}/{id}", record.tenant),
        })
    });
    let inline = record.payload.as_deref().map(serde_json::from_str);
    wire::Payload {
        payload: inline.and_then(Result::ok).unwrap_or_default(),
        payload_bytes: record.payload_bytes,
        spilled,
    }
}
