//! Export of a workspace, diff and log. Where a name may mean either, a workspace comes before a snapshot.

use std::{
    io::{self, Write},
    mem,
    sync::Arc,
    time::SystemTime,
};

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
    http::HeaderMap,
    response::Response,
};
use futures_util::{TryFutureExt, future::Either};
use serde::Deserialize;
use tokio::sync::mpsc;
use utoipa::IntoParams;

use crate::{
    api::{
        Host,
        admission::Ticket,
        caller::Caller,
        error::ApiError,
        repository::{Owner, TAR, streamed},
        workspaces::{answer, parse},
    },
    storage::{
        repository::{self, Live, Tree},
        workspace::Error,
    },
    tenant::TenantId,
};
use awc_protocol::checkpoints::*;
use awc_snapshot::{Manifest, SnapshotId};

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
    let repository = &host.repository;
    let work = match changes {
        true => Either::Left(
            repository
                .export_changes(&tenant, live, ignore_quota, out)
                .await?,
        ),
        false => Either::Right(
            repository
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
    let repository = &host.repository;
    let new = match find(&host, &ticket, &tenant, &to).await? {
        Some(live) => Tree::Workspace(live),
        None => Tree::Snapshot(repository.manifest(&tenant, &to).await?),
    };
    let old = match (from, &new) {
        (Some(from), _) => repository.manifest(&tenant, &from).await?,
        (None, Tree::Workspace(live)) => live.last.clone().into(),
        (None, Tree::Snapshot(manifest)) => {
            let orphan = || ApiError::invalid("that snapshot has no parent; name two to compare");
            let parent = Manifest::decode_unlimited(manifest)
                .map_err(repository::Error::from)?
                .parent()
                .ok_or_else(orphan)?;
            repository.manifest(&tenant, &parent.to_string()).await?
        }
    };
    ticket.leave_slot();
    let (out, pieces) = mpsc::channel(4);
    let work = repository
        .diff(&tenant, (&old, new), JsonDiff::default(), out)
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
            None => SnapshotId::of(&host.repository.manifest(&tenant, &of).await?),
        },
    };
    let mut line = host.repository.lineage(&tenant, first, PAGE + 1).await?;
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
) -> Result<Option<SnapshotId>, repository::Error> {
    let Ok(name) = name.parse() else {
        return Ok(None);
    };
    let status = host
        .repository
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

/// Writes a [`Changes`] document one difference at a time.
#[derive(Default)]
struct JsonDiff {
    has_begun: bool,
}

impl repository::DiffFormat for JsonDiff {
    fn difference(
        &mut self,
        out: &mut impl Write,
        path: &[u8],
        change: awc_snapshot::Change,
    ) -> io::Result<()> {
        let path = match path {
            b"" => ".".into(),
            path => String::from_utf8_lossy(path).into(),
        };
        let change = match change {
            awc_snapshot::Change::Added => Change::Added,
            awc_snapshot::Change::Removed => Change::Removed,
            awc_snapshot::Change::Modified => Change::Modified,
            awc_snapshot::Change::Metadata => Change::Metadata,
        };
        let has_begun = mem::replace(&mut self.has_begun, true);
        out.write_all(if has_begun { b"," } else { br#"{"changes":["# })?;
        Ok(serde_json::to_writer(out, &Difference { path, change })?)
    }

    fn finish(self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(if self.has_begun {
            b"]}"
        } else {
            br#"{"changes":[]}"#
        })
    }
}
