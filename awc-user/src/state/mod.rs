//! The state database, `db/state.db`, behind the SQLite guard. The `state` thread opens it and
//! publishes its health, so that asking for the health never touches the disk.

mod error;
mod health;
pub(crate) mod idempotency;
mod monitor;
mod schema;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use awc_sqlite_guard::{
    CheckpointMode, Database, Error as GuardError, Options, Policy, rusqlite::ErrorCode,
};
use tokio::{sync::watch, task::spawn_blocking};

pub(crate) use self::{
    error::Error,
    health::{Condition, Health, source},
    monitor::DatabaseMonitor,
};

/// How long a request that arrives just after the daemon starts waits for the database to open.
const OPENING_WAIT: Duration = Duration::from_secs(5);

/// The options for every database of the daemon. They are exclusive because SQLite otherwise writes
/// through a mapping of a `-shm` file, which raises SIGBUS when the volume has no block for it.
pub(crate) fn database_options() -> Options {
    Options::new().exclusive(true)
}

/// Names the cause when a database cannot be opened because of another process's lock.
pub(crate) fn explain_lock(error: GuardError) -> GuardError {
    let locked = "the database is locked because another program has it open; close that program";
    let cause = error.as_sqlite();
    match cause.and_then(|cause| cause.sqlite_error_code()) {
        Some(ErrorCode::DatabaseBusy) => GuardError::aborted(locked),
        _ => error,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub path: PathBuf,
    pub guard: awc_sqlite_guard::Settings,
    pub wal_target_bytes: u64,
    pub wal_max_bytes: u64,
}

/// A handle to the state database. Clones share the database.
#[derive(Clone)]
pub(crate) struct State {
    path: Arc<Path>,
    health: watch::Receiver<Arc<Health>>,
}

/// The result of a compaction. The sizes are of the database and its write-ahead log together.
pub(crate) struct Compacted {
    pub bytes_before: u64,
    pub bytes_after: u64,
    pub log_emptied: bool,
}

impl State {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn health(&self) -> Arc<Health> {
        self.health.borrow().clone()
    }

    /// Waits for the guard's policy, which every database of the daemon uses.
    pub(crate) async fn policy(&self) -> Option<Policy> {
        let mut health = self.health.clone();
        let known = health.wait_for(|health| health.policy.is_some()).await;
        known.ok()?.policy.clone()
    }

    /// Runs `work` on a blocking thread, where it finishes even if the future is dropped.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, GuardError> + Send + 'static,
    ) -> Result<T, Error> {
        let mut watch = self.health.clone();
        let opened = watch.wait_for(|health| health.condition != Condition::Opening);
        // After a timeout there is no database, which is reported below.
        drop(tokio::time::timeout(OPENING_WAIT, opened).await);
        let health = self.health();
        let Some(database) = health.database.clone() else {
            return Err(Error::while_closed(&health));
        };
        (blocking(database, work).await)
            .map_err(|error| Error::from_guard(&error, health.policy.as_ref()))
    }

    /// Runs best-effort work. Unlike [`run`](Self::run), this does not wait for the database to
    /// open, and does not count a failure as a refusal.
    pub(crate) async fn run_best_effort<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T, GuardError> + Send + 'static,
    ) -> Option<T> {
        let outcome = blocking(self.health().database.clone()?, work).await;
        (outcome.inspect_err(|error| tracing::debug!("state database work failed: {error}"))).ok()
    }

    pub(crate) async fn compact(&self, checkpoint_only: bool) -> Result<Compacted, Error> {
        let path = self.path.clone();
        self.run(move |database| {
            let size = || {
                let file = fs::metadata(&path).map_err(GuardError::aborted)?;
                let log = database.diagnostics().wal_bytes.unwrap_or(0);
                Ok::<_, GuardError>(file.len() + log)
            };
            let empty_log = || database.checkpointer().checkpoint(CheckpointMode::Truncate);
            let bytes_before = size()?;
            // Emptying the log needs no space, and may free the space that the vacuum needs.
            let mut checkpoint = empty_log()?;
            if !checkpoint_only {
                database.vacuum()?;
                checkpoint = empty_log()?;
            }
            Ok(Compacted {
                bytes_before,
                bytes_after: size()?,
                log_emptied: !checkpoint.busy,
            })
        })
        .await
    }
}

async fn blocking<T: Send + 'static>(
    database: Database,
    work: impl FnOnce(&Database) -> Result<T, GuardError> + Send + 'static,
) -> Result<T, GuardError> {
    let outcome = spawn_blocking(move || work(&database)).await;
    outcome.unwrap_or(Err(GuardError::Panicked))
}
