//! Export and diff of a workspace on this host. Like a snapshot's [downloads](super::downloads),
//! they read straight from the store and use no local space.

use std::io::{self, BufWriter, Write};

use bytes::Bytes;
use tokio::{runtime::Handle, sync::mpsc};

use super::{Error, Repository, Slot, downloads::ChannelWriter};
use crate::tenant::TenantId;
use awc_snapshot::{Change, Limits, Snapshot, SnapshotId, Upper};

/// What is needed to read the current files of a workspace on this host.
pub(crate) struct Live {
    pub upper: Upper,
    /// The manifests of the workspace's base, and of its last checkpoint (the base if it has none).
    pub base: Vec<u8>,
    pub last: Vec<u8>,
    /// Returns false once the deletion of the upper has begun.
    pub is_intact: Box<dyn Fn() -> bool + Send + Sync>,
}

/// One side of a diff: a snapshot's manifest, or a workspace.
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
    fn check_intact(&self) -> Result<(), awc_snapshot::Error> {
        let deleted = || awc_snapshot::Error::Upper(io::Error::other("it was deleted meanwhile"));
        (self.is_intact)().then_some(()).ok_or_else(deleted)
    }

    /// Runs `write` in `slot`, and fails if the upper was deleted before the tar was complete.
    async fn export(
        self,
        slot: Slot,
        out: mpsc::Sender<Bytes>,
        max_bytes: u64,
        write: impl FnOnce(&Self, ChannelWriter<'_>, u64) -> Result<bool, awc_snapshot::Error>
        + Send
        + 'static,
    ) -> Result<bool, Error> {
        slot.run(move |cancel| {
            let is_disturbed = write(&self, ChannelWriter { out, cancel }, max_bytes)?;
            self.check_intact()?;
            Ok(is_disturbed)
        })
        .await
    }
}

impl Repository {
    /// Like [`Self::export`], for a workspace and without limits on the tree's shape. The export
    /// returns whether files changed while it ran.
    pub(crate) async fn export_live(
        &self,
        tenant: &TenantId,
        live: Live,
        ignores_quota: bool,
        out: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<bool, Error>> + use<>, Error> {
        let slot = self.downloads.take(tenant).await?;
        let base = Snapshot::open(&live.base, self.remote(tenant).await?, Limits::NONE)?;
        let export = move |live: &Live, out: ChannelWriter<'_>, max_bytes| {
            awc_snapshot::export_upper(&live.upper, &base, &Handle::current(), out, max_bytes)
        };
        Ok(live.export(slot, out, self.max_export_bytes(ignores_quota), export))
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
        let export = |live: &Live, out: ChannelWriter<'_>, max_bytes| {
            awc_snapshot::export_changes(&live.upper, SnapshotId::of(&live.base), out, max_bytes)
        };
        Ok(live.export(slot, out, self.max_export_bytes(ignores_quota), export))
    }

    fn max_export_bytes(&self, ignores_quota: bool) -> u64 {
        match ignores_quota {
            true => u64::MAX,
            false => self.settings.quotas.max_export_bytes,
        }
    }

    /// Takes a slot and returns the diff, which sends the differences to `out` in `format`.
    pub(crate) async fn diff<F: DiffFormat>(
        &self,
        tenant: &TenantId,
        (old, new): (&[u8], Tree),
        mut format: F,
        out: mpsc::Sender<Bytes>,
    ) -> Result<impl Future<Output = Result<(), Error>> + use<F>, Error> {
        let slot = self.downloads.take(tenant).await?;
        let remote = self.remote(tenant).await?;
        let open = |manifest: &[u8]| Snapshot::open(manifest, remote.clone(), self.settings.limits);
        let old = open(old)?;
        let (new, live) = match new {
            Tree::Snapshot(manifest) => (open(&manifest)?, None),
            Tree::Workspace(live) => (open(&live.base)?, Some(live)),
        };
        Ok(slot.run(move |cancel| {
            let mut out = BufWriter::with_capacity(64 << 10, ChannelWriter { out, cancel });
            let upper = live.as_ref().map(|live| &live.upper);
            awc_snapshot::diff(&old, &new, upper, &Handle::current(), |path, change| {
                cancel.check().map_err(io::Error::other)?;
                change.map_or(Ok(()), |change| format.difference(&mut out, path, change))
            })?;
            live.as_ref().map_or(Ok(()), Live::check_intact)?;
            let end = format.finish(&mut out).and_then(|()| out.flush());
            Ok(end.map_err(awc_snapshot::Error::Output)?)
        }))
    }
}
