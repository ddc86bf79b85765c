//! The routes and metrics of the history, the operations and the audit trail.

mod audit;
mod events;
mod explain;
mod incidents;
mod metrics;
mod model {
    pub(super) use awc_protocol::{history::*, incidents::*, offboarding::*};
}
mod offboard;
mod operations;
pub(crate) mod readings;

use std::sync::Arc;

use awc_governor::Lane;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

pub(super) use self::{
    metrics::{render, usage},
    operations::operation,
};
use super::{
    Host,
    admission::Ticket,
    caller::Scope,
    error::ApiError,
    route::{Leaves, Routes, Terms},
};
use crate::{
    history::{History, Kind, Page, Record, Selection, now, rfc3339, spill_expiry},
    state,
};

pub(super) fn routes(routes: Routes<Arc<Host>>) -> Routes<Arc<Host>> {
    let read = Terms::lane(Lane::Read);
    let operator = |lane| Terms {
        operator_only: true,
        leaves: Leaves::Nothing,
        ..Terms::lane(lane)
    };
    routes
        .add(read, routes!(events::events))
        .add(read, routes!(events::follow))
        .add(operator(Lane::Write), routes!(events::note))
        .add(read, routes!(events::payload))
        .add(read, routes!(operations::list_operations))
        .add(read, routes!(operations::wait))
        .add(read, routes!(explain::explain))
        .add(read, routes!(explain::usage))
        .add(operator(Lane::Read), routes!(audit::audit))
        .add(operator(Lane::Write), routes!(offboard::offboard))
}

/// Where to start. With neither, it is the oldest record that is kept.
#[derive(Clone, Copy, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Start {
    /// A cursor.
    after: Option<u64>,
    /// This long ago.
    since_seconds: Option<u64>,
}

impl Start {
    fn cursor(self) -> u64 {
        let since = self.since_seconds.map_or(0, |seconds| ago(seconds) * 1000);
        // SQLite's integers are signed.
        self.after.unwrap_or(since).min(u64::MAX >> 1)
    }

    /// Only a cursor can fall behind.
    fn place(self, page: &Page) -> model::Place {
        model::Place {
            next: page.next,
            more: page.has_more,
            missed: page.missed && self.after.is_some(),
        }
    }
}

/// In milliseconds since 1970.
fn ago(seconds: u64) -> u64 {
    now().saturating_sub(seconds.saturating_mul(1000))
}

fn selection(scope: &Scope, kinds: &[Kind]) -> Selection {
    Selection {
        tenants: match scope {
            Scope::All => None,
            Scope::Only(names) => Some(names.clone()),
        },
        kinds: kinds.into(),
    }
}

/// Runs `work` on a blocking thread, once the stores have been looked for.
async fn consult<T: Send + 'static>(
    host: &Arc<Host>,
    ticket: &Ticket,
    work: impl FnOnce(&Host, &History) -> awc_sqlite_guard::Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    ready(host).await?;
    let own = host.clone();
    let outcome = ticket.clone().blocking(move || work(&own, &own.history));
    outcome.await?.map_err(|error| failure(host, &error))
}

async fn ready(host: &Host) -> Result<(), ApiError> {
    let late = "the history is not open yet: the state volume does not answer; see `awc status`";
    (host.history.is_open().await.then_some(())).ok_or_else(|| ApiError::unavailable(late))
}

fn failure(host: &Host, error: &awc_sqlite_guard::Error) -> ApiError {
    match state::Error::from_guard(error, host.state.health().policy.as_ref()) {
        state::Error::Refused(refusal) => refusal.into(),
        state::Error::Unavailable { .. } => ApiError::unavailable(format!(
            "cannot use the history: {error}; the daemon's log names the file, and deleting a damaged one starts it afresh"
        )),
    }
}

fn stopping() -> ApiError {
    ApiError::unavailable("awcd is stopping; ask again once it is back")
}

/// A reference is hidden from the moment that its payload is.
fn payload_of(record: &Record) -> model::Payload {
    let spilled = record.spill.as_ref().and_then(|id| {
        Some(model::Spilled {
            expires_at: rfc3339(spill_expiry(id).filter(|&at| at > now())?),
            id: format!("{}/{id}", record.tenant),
        })
    });
    let inline = record.payload.as_deref().map(serde_json::from_str);
    model::Payload {
        payload: inline.and_then(Result::ok).unwrap_or_default(),
        payload_bytes: record.payload_bytes,
        spilled,
    }
}
