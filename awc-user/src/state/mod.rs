//! The daemon's own database, behind the SQLite guard. A thread of its own opens it and keeps
//! looking at it, so that whoever only asks how it is never touches the disk.

mod error;
mod health;
pub(crate) mod idempotency;
mod keeper;
mod schema;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use awc_sqlite_guard::{CheckpointMode, Database, Options, Policy, rusqlite::ErrorCode};
use tokio::{sync::watch, task::spawn_blocking};

pub(crate) use self::{
    error::Error,
    health::{Condition, Health, source},
    keeper::Keeper,
};

/// How long an operation that arrives just after the start waits for the database to open.
const OPENING_WAIT: Duration = Duration::from_secs(5);

/// What every database of the daemon is opened with. Exclusive, because SQLite otherwise writes
/// through a mapping of a `-shm` file, which raises SIGBUS when the volume has no block for it.
pub(crate) fn database_options() -> Options {
    Options::new().exclusive(true)
}

/// Names the cause when a database cannot be opened because of another process's lock.
pub(crate) fn explain_lock(error: awc_sqlite_guard::Error) -> awc_sqlite_guard::Error {
    match error
        .as_sqlite()
        .and_then(|cause| cause.sqlite_error_code())
    {
        Some(ErrorCode::DatabaseBusy) => awc_sqlite_guard::Error::aborted(
            "the database is locked because another program has it open; close that program",
        ),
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

/// Clones share the database.
#[derive(Clone)]
pub(crate) struct State {
    path: Arc<Path>,
    health: watch::Receiver<Arc<Health>>,
}

/// The database and its log together.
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

    /// The guard's policy for every database of the daemon.
    pub(crate) async fn policy(&self) -> Option<Policy> {
        let mut health = self.health.clone();
        let known = health.wait_for(|health| health.policy.is_some()).await;
        known.ok()?.policy.clone()
    }

    /// Runs `work` on a blocking thread. It goes on to its end if the future is dropped.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> awc_sqlite_guard::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let mut watch = self.health.clone();
        let opened = watch.wait_for(|health| health.condition != Condition::Opening);
        drop(tokio::time::timeout(OPENING_WAIT, opened).await);
        let health = self.health();
        let Some(database) = health.database.clone() else {
            return Err(Error::while_closed(&health));
        };
        (blocking(database, work).await)
            .map_err(|error| Error::from_guard(&error, health.policy.as_ref()))
    }

    /// For work that no request depends on: it does not wait for the database to open, and its
    /// failure is not counted as a refusal.
    pub(crate) async fn attempt<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> awc_sqlite_guard::Result<T> + Send + 'static,
    ) -> Option<T> {
        let outcome = blocking(self.health().database.clone()?, work).await;
        (outcome.inspect_err(|error| tracing::debug!("in the state database: {error}"))).ok()
    }

    pub(crate) async fn compact(&self, checkpoint_only: bool) -> Result<Compacted, Error> {
        let path = self.path.clone();
        self.run(move |database| {
            let size = || {
                let file = fs::metadata(&path).map_err(awc_sqlite_guard::Error::aborted)?;
                let log = database.diagnostics().wal_bytes.unwrap_or(0);
                Ok::<_, awc_sqlite_guard::Error>(file.len() + log)
            };
            let empty_log = || database.checkpointer().checkpoint(CheckpointMode::Truncate);
            let bytes_before = size()?;
            // First, because that needs no room, and may make the room that the rebuild needs.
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
    work: impl FnOnce(&Database) -> awc_sqlite_guard::Result<T> + Send + 'static,
) -> awc_sqlite_guard::Result<T> {
    let outcome = spawn_blocking(move || work(&database)).await;
    outcome.unwrap_or(Err(awc_sqlite_guard::Error::Panicked))
}
