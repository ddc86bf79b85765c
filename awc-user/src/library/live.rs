//! Reads that involve a workspace or a lineage: export, diff and log. Like the passes over a
//! snapshot, they go straight to the store and use no local space.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::{runtime::Handle, sync::mpsc};
use utoipa::ToSchema;

use super::{Error, Library, passes::Outgoing};
use crate::{
    snapshot::{self, Change, Limits, Manifest, Snapshot, Upper},
    store::{SnapshotId, StoreError},
    tenant::TenantId,
};

/// A workspace on this host.
pub(crate) struct Live {
    pub upper: Upper,
    /// The manifests of what the upper lies on, and of its last checkpoint or else of that.
    pub base: Vec<u8>,
    pub last: Vec<u8>,
    /// False once the upper's deletion has begun.
    pub is_intact: Box<dyn Fn() -> bool + Send + Sync>,
}

pub(crate) enum Tree {
    Snapshot(Bytes),
    Workspace(Live),
}

/// One path that differs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Difference {
    /// From the root, which is `.`. Bytes that are not UTF-8 show as U+FFFD.
    pub path: String,
    pub change: Change,
}

impl Live {
    fn confirm(&self) -> Result<(), snapshot::Error> {
        let deleted = || snapshot::Error::Upper(io::Error::other("it was deleted meanwhile"));
        (self.is_intact)().then_some(()).ok_or_else(deleted)
    }
}

impl Library {
    /// Like [`Self::export`], under no structural limit. The work ends in whether files changed meanwhile.
    pub(crate) async fn export_live(
        &self,
        tenant: &TenantId,
        live: Live,
        ignores_quota: bool,
        out: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<bool, Error>> + use<>, Error> {
        let slot = self.downloads.take(tenant).await?;
        let base = Snapshot::open(&live.base, self.remote(tenant).await?, Limits::NONE)?;
        let max_bytes = self.max_export_bytes(ignores_quota);
        Ok(slot.run(move |halt| {
            let out = Outgoing { out, halt };
            let is_disturbed =
                snapshot::export_upper(&live.upper, &base, &Handle::current(), out, max_bytes)?;
            live.confirm()?;
            Ok(is_disturbed)
        }))
    }

    /// Like [`Self::export_live`], for the upper alone. It works while the store cannot be opened.
    pub(crate) async fn export_changes(
        &self,
        tenant: &TenantId,
        live: Live,
        ignores_quota: bool,
        out: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<bool, Error>> + use<>, Error> {
        let slot = self.downloads.take(tenant).await?;
        let max_bytes = self.max_export_bytes(ignores_quota);
        Ok(slot.run(move |halt| {
            let (base, out) = (SnapshotId::of(&live.base), Outgoing { out, halt });
            let is_disturbed = snapshot::export_changes(&live.upper, base, out, max_bytes)?;
            live.confirm()?;
            Ok(is_disturbed)
        }))
    }

    fn max_export_bytes(&self, ignores_quota: bool) -> u64 {
        match ignores_quota {
            true => u64::MAX,
            false => self.settings.quotas.max_export_bytes,
        }
    }

    /// Gives the work to be done. It sends `{"changes": [...]}` to `out`.
    pub(crate) async fn diff(
        &self,
        tenant: &TenantId,
        old: &[u8],
        new: Tree,
        out: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<(), Error>> + use<>, Error> {
        let slot = self.downloads.take(tenant).await?;
        let remote = self.remote(tenant).await?;
        let open = |manifest| Snapshot::open(manifest, remote.clone(), self.settings.limits);
        let (old, (new, live)) = (
            open(old)?,
            match new {
                Tree::Snapshot(manifest) => (
                    Snapshot::open(&manifest, remote, self.settings.limits)?,
                    None,
                ),
                Tree::Workspace(live) => (
                    Snapshot::open(&live.base, remote, self.settings.limits)?,
                    Some(live),
                ),
            },
        );
        Ok(slot.run(move |halt| {
            let (mut out, mut lead) = (
                BufWriter::with_capacity(64 << 10, Outgoing { out, halt }),
                r#"{"changes":["#,
            );
            let upper = live.as_ref().map(|live| &live.upper);
            snapshot::diff(&old, &new, upper, &Handle::current(), |path, change| {
                halt.check().map_err(io::Error::other)?;
                let Some(change) = change else { return Ok(()) };
                let path = if path.is_empty() {
                    ".".into()
                } else {
                    String::from_utf8_lossy(path).into()
                };
                out.write_all(std::mem::replace(&mut lead, ",").as_bytes())?;
                Ok(serde_json::to_writer(
                    &mut out,
                    &Difference { path, change },
                )?)
            })?;
            live.as_ref().map_or(Ok(()), Live::confirm)?;
            let end = write!(out, "{}]}}", lead.trim_start_matches(',')).and_then(|()| out.flush());
            Ok(end.map_err(snapshot::Error::Output)?)
        }))
    }

    pub(crate) async fn manifest(
        &self,
        tenant: &TenantId,
        name_or_id: &str,
    ) -> Result<Bytes, Error> {
        Ok(self.remote(tenant).await?.manifest(name_or_id).await?)
    }

    /// `first` and its ancestors, up to `count` of them or one that the store no longer has.
    pub(crate) async fn lineage(
        &self,
        tenant: &TenantId,
        first: SnapshotId,
        count: usize,
    ) -> Result<Vec<(SnapshotId, Manifest)>, Error> {
        let (remote, mut next, mut line) = (self.remote(tenant).await?, Some(first), Vec::new());
        while let Some(id) = next.filter(|_| line.len() < count) {
            let manifest = match remote.manifest(&id.to_string()).await {
                Err(StoreError::NoSuchSnapshot(_)) if id != first => break,
                manifest => Manifest::decode_unlimited(&manifest?)?,
            };
            next = manifest.parent();
            line.push((id, manifest));
        }
        Ok(line)
    }
}
