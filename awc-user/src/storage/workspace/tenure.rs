//! A workspace's lease, as this host holds it. A writable mount takes it and renews it. Losing it
//! never touches the mount or the upper: it only stops checkpoints from moving the head.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{Error, Leasing, Workspace, Workspaces};
use crate::{
    storage::{
        repository::Repository,
        store::{Lease, LeaseError, Name, StoreError, Terms, Token, while_answering},
    },
    tenant::TenantId,
};
use awc_snapshot::SnapshotId;

/// How long `unmount`, `rm` and the janitor wait for the store's next answer.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(5);

/// What this host knows of a writable mount's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    Held,
    /// It has been revoked or taken over.
    Lost,
    /// It could not be renewed for `lease.disconnected_grace_seconds`.
    Doubtful,
}

#[derive(Default)]
pub(super) struct Tenure {
    /// Whether an earlier daemon made the upper.
    is_found: bool,
    lease: OnceLock<Arc<Lease>>,
    renewal: Mutex<Option<JoinHandle<()>>>,
    /// With the warning for the tenant.
    standing: Mutex<Option<(Standing, Option<String>)>>,
    pub owes_release: Mutex<bool>,
    /// Set by an unmount, and cleared once it is known that the upper must stay.
    pub drop_at: Mutex<Option<Instant>>,
}

impl Tenure {
    pub(super) fn found() -> Self {
        Self {
            is_found: true,
            ..Self::default()
        }
    }

    pub(super) fn opened(&self) -> Option<Arc<Lease>> {
        self.lease.get().cloned()
    }

    pub(super) fn standing(&self) -> (Option<Standing>, Option<String>) {
        let (standing, warning) = self.standing.lock().clone().unzip();
        (standing, warning.flatten())
    }
}

/// What it takes to reach the store on an upper's behalf.
#[derive(Clone)]
pub(super) struct Notary {
    pub repository: Arc<Repository>,
    pub settings: Leasing,
}

impl Notary {
    pub(super) async fn open(
        &self,
        tenant: &TenantId,
        name: &Name,
        token: Token,
        base: SnapshotId,
    ) -> Result<Lease, StoreError> {
        let terms = Terms {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            expiry: self.settings.expiry,
            key_retention: self.settings.key_retention,
        };
        let chain = self.repository.tenant_store(tenant).await?.chain(name);
        Ok(Lease::new(chain, token, base, terms))
    }

    async fn lease(&self, workspace: &Workspace) -> Result<Arc<Lease>, Error> {
        let (record, tenure) = (workspace.record()?, &workspace.tenure);
        if let Some(lease) = tenure.lease.get() {
            return Ok(lease.clone());
        }
        let lease = self
            .open(
                &workspace.tenant,
                &workspace.name,
                record.token(),
                record.snapshot(),
            )
            .await?;
        let lease = if tenure.is_found {
            lease.found().made_in(record.store)
        } else {
            lease
        };
        Ok(tenure.lease.get_or_init(|| Arc::new(lease)).clone())
    }

    async fn keep_renewing(self, workspace: Arc<Workspace>, mut pause: Duration) {
        let Leasing {
            renew_interval,
            disconnected_grace,
            ..
        } = self.settings;
        let (tenant, name) = (&workspace.tenant, &workspace.name);
        let report = |standing, warning: Option<String>| {
            let mut shown = workspace.tenure.standing.lock();
            let is_news = shown
                .as_ref()
                .is_some_and(|(before, _)| *before != standing);
            match &warning {
                Some(warning) if is_news => tracing::warn!(%tenant, workspace = %name, ?warning),
                None if is_news => {
                    tracing::info!(%tenant, workspace = %name, "the lease is renewed again")
                }
                _ => {}
            }
            // Empty once it has been unmounted.
            if shown.is_some() {
                *shown = Some((standing, warning));
            }
        };
        let mut failing_since = None;
        loop {
            sleep(pause).await;
            let started = Instant::now();
            let doubt_at = *failing_since.get_or_insert(started) + disconnected_grace;
            let doubt = |cause: &dyn std::fmt::Display| {
                report(
                    Standing::Doubtful,
                    Some(format!(
                        "the lease on {name} is doubtful: it has not been renewed for over {} s ({cause}); another host may take it over, and changes here are kept",
                        disconnected_grace.as_secs()
                    )),
                );
            };
            let mut attempt =
                std::pin::pin!(async { Ok(self.lease(&workspace).await?.renew().await?) });
            let renewed: Result<_, Error> =
                match timeout(doubt_at.saturating_duration_since(started), &mut attempt).await {
                    Ok(renewed) => renewed,
                    Err(_) => {
                        doubt(&"the store does not answer");
                        attempt.await
                    }
                };
            pause = match renewed {
                Ok(_) => {
                    failing_since = None;
                    report(Standing::Held, None);
                    renew_interval.saturating_sub(started.elapsed())
                }
                Err(Error::Store(lost @ StoreError::Lease(LeaseError::Lost { .. }))) => {
                    return report(Standing::Lost, Some(lost.to_string()));
                }
                Err(error) => {
                    if Instant::now() >= doubt_at {
                        doubt(&error);
                    }
                    renew_interval.min(RETRY)
                }
            };
        }
    }
}

impl Workspaces {
    /// Asks the store nothing.
    pub(super) fn lease(&self, workspace: &Workspace) -> Result<Arc<Lease>, Error> {
        self.runtime.block_on(self.notary.lease(workspace))
    }

    pub(crate) fn warning(&self, tenant: &TenantId, name: &Name) -> Option<String> {
        self.find(tenant, name).ok()?.tenure.standing().1
    }

    /// The first renewal comes after `pause`.
    pub(super) fn hold(&self, workspace: &Arc<Workspace>, pause: Duration) {
        let tenure = &workspace.tenure;
        *tenure.standing.lock() = Some((Standing::Held, None));
        *tenure.owes_release.lock() = false;
        let task = self
            .runtime
            .spawn(self.notary.clone().keep_renewing(workspace.clone(), pause));
        tenure
            .renewal
            .lock()
            .replace(task)
            .inspect(JoinHandle::abort);
    }

    /// For a workspace that is not mounted: stops renewing, and starts the grace.
    pub(super) fn let_go(&self, workspace: &Workspace) {
        let tenure = &workspace.tenure;
        tenure.renewal.lock().take().inspect(JoinHandle::abort);
        *tenure.standing.lock() = None;
        *tenure.owes_release.lock() = true;
        *tenure.drop_at.lock() = Some(Instant::now() + self.settings.leasing.local_grace);
        self.chores.notify_one();
    }

    /// During a turn. If the store does not take it soon, it stays owed.
    pub(super) fn release_lease(&self, workspace: &Workspace) -> Result<(), Error> {
        if *workspace.tenure.owes_release.lock() && workspace.record.is_ok() {
            self.briefly(self.lease(workspace)?.release())?;
        }
        *workspace.tenure.owes_release.lock() = false;
        Ok(())
    }

    /// Gives up on a store that has stopped answering, which every call on a lease allows.
    pub(super) fn briefly<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        self.runtime.block_on(while_answering(PATIENCE, call))
    }
}
