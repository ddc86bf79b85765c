//! Looking back: incidents, and usage over a period.

use std::{cmp::Reverse, sync::Arc};

use awc_common::Account;
use awc_sqlite_guard::Result as Read;
use axum::{
    Extension, Json,
    extract::{Query, State},
};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{ago, failure, incidents::Inquiry, model, readings, ready, selection};
use crate::{
    api::{Host, admission::Ticket, caller::Scope, error::ApiError, views},
    history::{HOST, Kind, Totals, now, rfc3339},
};
use awc_protocol::usage::OnBehalf;

const DAY_SECONDS: u64 = 24 * 3600;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Since {
    /// How far back to look: a day, unless given.
    since_seconds: Option<u64>,
}

/// The incidents of a period. A tenant sees every level, and of the writers only itself.
#[utoipa::path(get, path = "/v1/explain", params(Since), responses((status = OK, body = model::Explanation)))]
pub(super) async fn explain(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Query(since): Query<Since>,
) -> Result<Json<model::Explanation>, ApiError> {
    look_back(host, ticket, since, move |host, since| {
        let mut wanted = selection(&scope, &[Kind::Incident, Kind::Containment]);
        (wanted.tenants.iter_mut()).for_each(|tenants| tenants.push(HOST.into()));
        // From the oldest, because an incident may have begun long before the period.
        let (mut inquiry, mut next) = (Inquiry::since(since), Some(0));
        while let Some(after) = next {
            let page = host.history.page(&wanted, after)?;
            next = page.has_more.then_some(page.next);
            (page.records.into_iter()).for_each(|record| inquiry.read(record));
        }
        let report = host.report.borrow().clone();
        let (incidents, actions, left_out) = inquiry.finish(&report);
        Ok(model::Explanation {
            since: rfc3339(since),
            incidents,
            actions,
            left_out,
            usage: period(host, &scope, since)?,
        })
    })
    .await
}

/// Each tenant's usage over a period, across restarts.
#[utoipa::path(get, path = "/v1/usage", params(Since), responses((status = OK, body = model::Period)))]
pub(super) async fn usage(
    State(host): State<Arc<Host>>,
    Extension(scope): Extension<Scope>,
    Extension(ticket): Extension<Ticket>,
    Query(since): Query<Since>,
) -> Result<Json<model::Period>, ApiError> {
    look_back(host, ticket, since, move |host, since| {
        period(host, &scope, since)
    })
    .await
}

/// These read much, so tenants take turns at them.
async fn look_back<T: Send + 'static>(
    host: Arc<Host>,
    ticket: Ticket,
    Since { since_seconds }: Since,
    work: impl FnOnce(&Host, u64) -> Read<T> + Send + 'static,
) -> Result<Json<T>, ApiError> {
    ready(&host).await?;
    let since = ago(since_seconds.unwrap_or(DAY_SECONDS));
    let work = move || work(&host, since).map_err(|error| failure(&host, &error));
    ticket.sampling(work).await?.map(Json)
}

fn period(host: &Host, scope: &Scope, since: u64) -> Read<model::Period> {
    let (since, mut sums) = host.history.usage(since, || readings::now(host))?;
    sums.retain(|name, _| scope.includes(name));
    let zero = views::usage(&Account::default(), &host.coverage.borrow().probes);
    let describe = |(name, totals)| {
        let Totals([dirtied, written, allocated, read, stalled, cached, stored]) = totals;
        let known = |amount: u64, zero: Option<u64>| (amount > 0).then_some(amount).or(zero);
        model::Used {
            name,
            dirtied_bytes: known(dirtied, zero.dirtied_bytes),
            written_bytes: known(written, zero.written_bytes),
            allocated_bytes: known(allocated, zero.allocated_bytes),
            read_bytes: known(read, zero.read_bytes),
            stall_seconds: ((stalled > 0).then_some(stalled as f64 / 1e3)).or(zero.stall_seconds),
            on_behalf: OnBehalf {
                cache_written_bytes: cached,
                store_written_bytes: stored,
            },
        }
    };
    let mut tenants: Vec<_> = sums.into_iter().map(describe).collect();
    tenants.sort_by_key(|own| {
        Reverse((own.written_bytes.max(own.dirtied_bytes)).max(own.allocated_bytes))
    });
    Ok(model::Period {
        since: rfc3339(since),
        until: rfc3339(now()),
        tenants,
    })
}
