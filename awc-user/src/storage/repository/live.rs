//! Reads that involve a workspace or a lineage: export, diff and log. Like the passes over a
//! snapshot, they go straight to the store and use no local space.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use tokio::{runtime::Handle, sync::mpsc};

use super::{Error, Repository, passes::Outgoing};
use crate::{storage::store::StoreError, tenant::TenantId};
use awc_snapshot::{Change, Limits, Manifest, Snapshot, SnapshotId, Upper};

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

/// Encodes the differences between two trees as a stream of bytes.
pub(crate) trait DiffFormat: Send + 'static {
    /// `path` is relative to the root, and empty for the root itself.
    fn difference(&mut self, out: &mut impl Write, path: &[u8], change: Change) -> io::Result<()>;
    fn finish(self, out: &mut impl Write) -> io::Result<()>;
}

impl Live {
    fn confirm(&self) -> Result<(), awc_snapshot::Error> {
        let deleted = || awc_snapshot::Error::Upper(io::Error::other("it was deleted meanwhile"));
        (self.is_intact)().then_some(()).ok_or_else(deleted)
    }
}

impl Repository {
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
                awc_snapshot::export_upper(&live.upper, &base, &Handle::current(), out, max_bytes)?;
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
            let is_disturbed = awc_snapshot::export_changes(&live.upper, base, out, max_bytes)?;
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

    /// Returns the work to be done, which sends `out` what `format` makes of the differences.
    pub(crate) async fn diff<F: DiffFormat>(
        &self,
        tenant: &TenantId,
        (old, new): (&[u8], Tree),
        mut format: F,
        out: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<(), Error>> + use<F>, Error> {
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
            let mut out = BufWriter::with_capacity(64 << 10, Outgoing { out, halt });
            let upper = live.as_ref().map(|live| &live.upper);
            awc_snapshot::diff(&old, &new, upper, &Handle::current(), |path, change| {
                halt.check().map_err(io::Error::other)?;
                change.map_or(Ok(()), |change| format.difference(&mut out, path, change))
            })?;
            live.as_ref().map_or(Ok(()), Live::confirm)?;
            let end = format.finish(&mut out).and_then(|()| out.flush());
            Ok(end.map_err(awc_snapshot::Error::Output)?)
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
