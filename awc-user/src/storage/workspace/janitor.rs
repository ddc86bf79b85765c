//! What is done for unmounted workspaces in the background: releasing leases that the
//! store could not take at the time, and deleting uppers that it holds in full once their grace
//! is over. With nothing due it does not wake.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use tokio::{task::spawn_blocking, time::timeout};

use super::{Error, Workspace, Workspaces, cleanup::Fate};
use crate::storage::store::{LeaseError, StoreError};

const RETRY: Duration = Duration::from_secs(5);

impl Workspaces {
    pub(super) async fn janitor(self: Arc<Self>) {
        while !self.is_stopping.load(SeqCst) {
            let all = self.clone();
            let next = spawn_blocking(move || all.do_chores()).await;
            match next.unwrap_or(Some(RETRY)) {
                Some(pause) => drop(timeout(pause, self.chores.notified()).await),
                None => self.chores.notified().await,
            }
        }
    }

    /// Returns how long it is until more is due.
    fn do_chores(&self) -> Option<Duration> {
        let mut waits = Vec::new();
        for workspace in self.all() {
            match self.tidy(&workspace) {
                Ok(wait) => waits.extend(wait),
                // Only a restart on the workspace's own store changes that.
                Err(Error::Store(StoreError::Lease(LeaseError::OtherStore { .. }))) => {}
                // The rest would wait as long.
                Err(Error::Store(StoreError::Late { .. })) => return Some(RETRY),
                Err(error) => {
                    tracing::debug!("the janitor will try again: {error}");
                    waits.push(RETRY);
                }
            }
        }
        waits.into_iter().min()
    }

    fn tidy(&self, workspace: &Arc<Workspace>) -> Result<Option<Duration>, Error> {
        if workspace.home.is_saving()? {
            let Some(_turn) = workspace.turn.try_lock() else {
                return Ok(Some(RETRY));
            };
            // Once it is deleted, what is at its path is a namesake's.
            if workspace.unless_deleted(()).is_err() {
                return Ok(None);
            }
            self.settle_checkpoint(workspace, false)?;
        }
        let tenure = &workspace.tenure;
        let wait = || {
            tenure
                .drop_at
                .lock()
                .map(|at| at.saturating_duration_since(Instant::now()))
        };
        if !*tenure.owes_release.lock() && wait() != Some(Duration::ZERO) {
            return Ok(wait());
        }
        let Some(_turn) = workspace.turn.try_lock() else {
            return Ok(Some(RETRY));
        };
        let is_unmounted = {
            let state = workspace.state.lock();
            state.counted.is_some() && state.intent.is_none()
        };
        if !is_unmounted {
            *tenure.owes_release.lock() = false;
            *tenure.drop_at.lock() = None;
            return Ok(None);
        }
        self.release_lease(workspace)?;
        if wait() == Some(Duration::ZERO) {
            match self.expire(workspace) {
                Ok(())
                | Err(
                    Error::Unsaved(_)
                    | Error::Damaged { .. }
                    | Error::Store(StoreError::Lease(LeaseError::Unknown(_))),
                ) => {}
                Err(error @ Error::CheckpointLost(..)) => {
                    tracing::warn!(tenant = %workspace.tenant, "{error}");
                }
                Err(error) => return Err(error),
            }
            *tenure.drop_at.lock() = None;
        }
        Ok(wait())
    }

    /// Only if the workspace can be resumed from the store, and nothing here would be lost.
    fn expire(&self, workspace: &Arc<Workspace>) -> Result<(), Error> {
        let lease = self.lease(workspace)?;
        let last = self.briefly(lease.chain().live())?;
        if self.is_saved_aside(workspace, &last)? {
            return Ok(());
        }
        // The record has a copy of the base's manifest, which may be the only one left.
        let base = workspace.record()?.snapshot();
        if last.head() == Some(base) && !self.briefly(lease.store().has_manifest(base))? {
            return Ok(());
        }
        self.delete(workspace, false, Fate::Stays)?;
        let (tenant, name) = (&workspace.tenant, &workspace.name);
        tracing::info!(%tenant, workspace = %name, "deleted its upper, all of which is in the store");
        Ok(())
    }
}
