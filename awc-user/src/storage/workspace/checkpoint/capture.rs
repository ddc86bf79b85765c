//! Reads an upper while its tenant runs, then once more with the tenant frozen.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use super::{
    Receipt,
    saved::{Head, Saved},
};
use crate::{
    fault,
    storage::workspace::{Error, Workspace, Workspaces},
};
use awc_snapshot::{Capture, Check, Reuse, Sink, SnapshotId};

/// A pass that read more took long enough for another to shorten the freeze.
const QUICK_PASS_BYTES: u64 = 16 << 20;
const OPEN_PASSES: usize = 3;
const FROZEN_PASSES: usize = 3;

impl Workspaces {
    /// Leaves the upload with all its packs sent, and the upper durable. `last` is the previous
    /// checkpoint, if the store still keeps it.
    pub(super) fn capture<'u>(
        &self,
        workspace: &Workspace,
        last: Option<Saved>,
        parent: SnapshotId,
        upload: Sink<'u>,
        check: Check<'_>,
    ) -> Result<(Sink<'u>, Saved, Receipt), Error> {
        let record = workspace.record()?;
        let check = &|| match self.is_stopping.load(SeqCst) {
            true => Err(awc_snapshot::Error::Source(Box::new(Error::Unavailable(
                "awcd is stopping".into(),
            )))),
            false => check(),
        };
        let (upper, base) = (workspace.home.read_upper(record)?, self.reopen(workspace)?);
        let reopen = |last: &Saved| {
            (self.runtime).block_on(
                self.repository
                    .reopen(&workspace.tenant, &last.head.manifest),
            )
        };
        let earlier = last.as_ref().map(reopen).transpose()?;
        let ledger = last.as_ref().map(|last| &last.ledger);
        let mut builds_on = vec![&record.manifest[..]];
        builds_on.extend(last.as_ref().map(|last| &last.head.manifest[..]));
        let (tenant, name) = (&workspace.tenant, &workspace.name);
        let loss = self.find_loss(tenant, &builds_on)?;
        let reuse = match (&loss, earlier.as_ref().zip(ledger)) {
            (Some(loss), _) => {
                tracing::warn!(%tenant, workspace = %name, "{loss}; uploading the whole upper");
                Reuse::Nothing
            }
            (None, Some((earlier, ledger))) => Reuse::BaseAnd(earlier, ledger),
            (None, None) => Reuse::Base,
        };
        let mut capture = Capture::begin(
            &upper,
            &base,
            reuse,
            upload,
            self.repository.limits(),
            check,
        )?;
        for _ in 0..OPEN_PASSES {
            if capture.pass(check)?.settled_bytes < QUICK_PASS_BYTES {
                break;
            }
        }
        fault::point("read")?;

        let mut frozen = Duration::ZERO;
        for _ in 0..FROZEN_PASSES {
            let (pass, held) = self.paused(workspace, |is_late| {
                fault::point("frozen")?;
                Ok(capture.pass(&|| match is_late() {
                    true => Err(awc_snapshot::Error::Source("the tenant was thawed".into())),
                    false => check(),
                })?)
            })?;
            frozen += held;
            fault::point("thawed")?;
            let Some(plan) = capture.plan()? else {
                continue;
            };
            capture.sync_upper(ledger)?;
            let (mut upload, manifest, ledger) = capture.finish(plan, parent)?;
            let head = Head::new(record, &manifest.encode(), !pass.is_disturbed);
            // The tenant may have replaced or deleted every file that the loss touches.
            if loss.is_some() {
                upload.wait_for_packs()?;
                if let Some(loss) = self.find_loss(tenant, &[&head.manifest])? {
                    return Err(Error::BaseLost(name.clone(), loss));
                }
            }
            let receipt = Receipt {
                point_in_time: Some(head.point_in_time),
                frozen_seconds: frozen.as_secs_f64(),
                dropped: pass.dropped,
                ..Receipt::default()
            };
            return Ok((upload, Saved { head, ledger }, receipt));
        }
        Err(Error::Tangled(workspace.name.clone()))
    }
}
