//! Export of a workspace, diff and log. Where a name may mean either, a workspace comes before a snapshot.

use std::{sync::Arc, time::SystemTime};

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
    http::HeaderMap,
    response::Response,
};
use futures_util::{TryFutureExt, future::Either};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use utoipa::{IntoParams, ToSchema};

use crate::{
    api::{
        Host,
        admission::Ticket,
        caller::Caller,
        error::ApiError,
        library::{Owner, TAR, streamed},
        workspaces::{answer, parse},
    },
    library::{self, Difference, Live, Tree},
    snapshot::Manifest,
    store::SnapshotId,
    tenant::TenantId,
    workspace::Error,
};

const DISTURBED: &str = "files changed while they were read, so the tar is not a point in time";
/// The most snapshots in one answer.
const PAGE: usize = 256;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct ExportOptions {
    /// Ignore `quota.max_export_bytes`. For the operator only.
    #[serde(default)]
    ignore_quota: bool,
    /// Only the upper, with its deletions. This needs no store.
    #[serde(default)]
    changes: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Pair {
    /// A snapshot. Without one, it is a workspace's last checkpoint or a snapshot's parent.
    from: Option<String>,
    /// A workspace on this host, or a snapshot.
    to: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Start {
    /// A workspace on any host, or a snapshot.
    of: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Changes {
    /// In tree order.
    pub changes: Vec<Difference>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Lineage {
    /// Newest first. It ends early at one that the store no longer has.
    pub snapshots: Vec<Ancestor>,
    /// The id to ask for to get the rest.
    pub next: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Ancestor {
    pub snapshot: String,
    pub parent: Option<String>,
    /// Seconds since 1970.
    pub created_at: u64,
    pub objects: u64,
    pub bytes: u64,
}

/// A workspace as a pax tar, mounted or not. It ends as a snapshot's does, and with the trailer
/// `Awc-Warning` if files changed meanwhile.
#[utoipa::path(
    get,
    path = "/v1/workspaces/{name}/tar",
    params(("name" = String, Path), ExportOptions),
    responses((status = OK, content_type = "application/x-tar"))
)]
pub(super) async fn export_workspace(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Extension(caller): Extension<Caller>,
    Owner(tenant): Owner,
    Path(name): Path<String>,
    Query(ExportOptions {
        ignore_quota,
        changes,
    }): Query<ExportOptions>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    if ignore_quota && !matches!(caller, Caller::Operator) {
        return Err(ApiError::permission_denied(
            "only the operator may ignore the export quota; use sudo and --tenant",
        ));
    }
    let live = find(&host, &ticket, &tenant, &name).await?;
    let live = match live {
        Some(live) => live,
        None => return Err(Error::Missing(parse(&name)?).into()),
    };
    ticket.leave_slot();
    let (out, pieces) = mpsc::channel(4);
    let library = &host.library;
    let work = match changes {
        true => Either::Left(
            library
                .export_changes(&tenant, live, ignore_quota, out)
                .await?,
        ),
        false => Either::Right(
            library
                .export_live(&tenant, live, ignore_quota, out)
                .await?,
        ),
    };
    let work = work.map_ok(|is_disturbed| is_disturbed.then_some(DISTURBED));
    streamed(work, pieces, TAR, ticket, &headers).await
}

/// The paths at which two trees differ. The answer is streamed, and fails as an export does.
#[utoipa::path(get, path = "/v1/diff", params(Pair), responses((status = OK, body = Changes)))]
pub(super) async fn diff(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Query(Pair { from, to }): Query<Pair>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    let library = &host.library;
    let new = match find(&host, &ticket, &tenant, &to).await? {
        Some(live) => Tree::Workspace(live),
        None => Tree::Snapshot(library.manifest(&tenant, &to).await?),
    };
    let old = match (from, &new) {
        (Some(from), _) => library.manifest(&tenant, &from).await?,
        (None, Tree::Workspace(live)) => live.last.clone().into(),
        (None, Tree::Snapshot(manifest)) => {
            let orphan = || ApiError::invalid("that snapshot has no parent; name two to compare");
            let parent = Manifest::decode_unlimited(manifest)?
                .parent()
                .ok_or_else(orphan)?;
            library.manifest(&tenant, &parent.to_string()).await?
        }
    };
    ticket.leave_slot();
    let (out, pieces) = mpsc::channel(4);
    let work = library
        .diff(&tenant, &old, new, out)
        .await?
        .map_ok(|()| None);
    streamed(work, pieces, "application/json", ticket, &headers).await
}

/// A workspace's head or a snapshot, and its ancestors.
#[utoipa::path(get, path = "/v1/log", params(Start), responses((status = OK, body = Lineage)))]
pub(super) async fn log(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Owner(tenant): Owner,
    Query(Start { of }): Query<Start>,
) -> Result<Json<Lineage>, ApiError> {
    let first = match head(&host, &tenant, &of).await? {
        Some(head) => head,
        None => match find(&host, &ticket, &tenant, &of).await? {
            Some(live) => SnapshotId::of(&live.last),
            None => SnapshotId::of(&host.library.manifest(&tenant, &of).await?),
        },
    };
    let mut line = host.library.lineage(&tenant, first, PAGE + 1).await?;
    let next = line.get(PAGE).map(|(id, _)| id.to_string());
    line.truncate(PAGE);
    let describe = |(id, manifest): (SnapshotId, Manifest)| Ancestor {
        snapshot: id.to_string(),
        parent: manifest.parent().map(|id| id.to_string()),
        created_at: (manifest.created().duration_since(SystemTime::UNIX_EPOCH))
            .map_or(0, |age| age.as_secs()),
        objects: manifest.objects(),
        bytes: manifest.bytes(),
    };
    Ok(Json(Lineage {
        snapshots: line.into_iter().map(describe).collect(),
        next,
    }))
}

async fn head(
    host: &Host,
    tenant: &TenantId,
    name: &str,
) -> Result<Option<SnapshotId>, library::Error> {
    let Ok(name) = name.parse() else {
        return Ok(None);
    };
    let status = host
        .library
        .tenant_store(tenant)
        .await?
        .chain(&name)
        .status()
        .await?;
    Ok(status.and_then(|status| status.entry.head()))
}

async fn find(
    host: &Host,
    ticket: &Ticket,
    tenant: &TenantId,
    name: &str,
) -> Result<Option<Live>, ApiError> {
    let (Ok(name), tenant) = (name.parse(), tenant.clone()) else {
        return Ok(None);
    };
    let found = answer(host, ticket.clone(), move |all| {
        match all.live(&tenant, &name) {
            Err(Error::Missing(_)) => Ok(None),
            live => live.map(Some),
        }
    });
    Ok(found.await?.0)
}
