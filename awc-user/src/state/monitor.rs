//! Opens the state database, retrying until that works, and publishes its health. Every call here
//! can block for as long as the disk hangs.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    sync::Arc,
};

use awc_sqlite_guard::{Database, Error, Phase, Policy, Result};
use awc_sys::process::monotonic;
use tokio::sync::watch;

use super::{Condition, Health, Settings, State, database_options, explain_lock, schema};

/// The cap on the default reserve, which is the guard's own default.
const MAX_DEFAULT_RESERVE: u64 = 1 << 30;

pub(crate) struct DatabaseMonitor {
    settings: Settings,
    health: watch::Sender<Arc<Health>>,
}

impl DatabaseMonitor {
    pub(crate) fn new(settings: Settings) -> (Self, State) {
        let (health, watch) = watch::channel(Arc::new(Health {
            read_at: monotonic(),
            ..Health::default()
        }));
        let state = State {
            path: settings.path.as_path().into(),
            health: watch,
        };
        (Self { settings, health }, state)
    }

    /// Fails if the schema is from an incompatible version of the daemon. This writes nothing, and
    /// so can run before the guard's policy is known.
    pub(crate) fn check_version(&self) -> Result<()> {
        let opened = database_options().open_read_only(&self.settings.path);
        match opened.and_then(|database| database.migrate(&schema::migrations())) {
            Err(error) if is_fatal(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Opens the database if needed, and publishes its health. `state_dir` is an error unless the
    /// daemon has locked the state directory. Fails only if trying again cannot help.
    pub(crate) fn refresh(&self, state_dir: io::Result<()>, emergency_bytes: u64) -> Result<()> {
        let before = self.health.borrow().clone();
        let policy = match &before.policy {
            Some(policy) => policy.clone(),
            // The reserve is below the emergency threshold, so that reaching it can be recorded.
            None => (self.settings.guard.clone())
                .default_reserve_bytes(MAX_DEFAULT_RESERVE.min(emergency_bytes / 2))
                .resolve()?,
        };
        let open = before.database.clone().zip(before.schema_version);
        let opened = (state_dir.map_err(Error::aborted))
            .and_then(|()| open.map_or_else(|| self.open(&policy), Ok));
        let mut health = match opened.and_then(|(db, version)| check_health(db, version)) {
            Ok(health) => health,
            Err(error) if is_fatal(&error) => return Err(error),
            Err(error) => Health {
                condition: Condition::Unavailable,
                error: Some(error),
                ..Health::default()
            },
        };
        (health.policy, health.read_at) = (Some(policy), monotonic());
        if health.condition != before.condition {
            let state = health.condition.label();
            match health.problem() {
                None => tracing::info!(path = ?self.settings.path, "the state database is {state}"),
                Some(problem) => tracing::warn!("the state database is {state}: {problem}"),
            }
        }
        self.health.send_replace(Arc::new(health));
        Ok(())
    }

    fn open(&self, policy: &Policy) -> Result<(Database, usize)> {
        let path = &self.settings.path;
        if let Some(dir) = path.parent() {
            // The mode is 0700 because the directory holds every tenant's records.
            (DirBuilder::new().recursive(true).mode(0o700).create(dir))
                .map_err(|error| Error::aborted(format!("cannot create {dir:?}: {error}")))?;
        }
        let database = database_options()
            .wal_target_bytes(self.settings.wal_target_bytes)
            .wal_max_bytes(self.settings.wal_max_bytes)
            .open(path, policy)
            .map_err(explain_lock)?;
        let version = database.migrate(&schema::migrations())?;
        // Create the guard's lock files now, while there may still be free inodes. A failure does
        // not matter here, because each write takes the lease again and reports its own error.
        drop(path.parent().map(|dir| policy.lease(dir)));
        Ok((database, version))
    }
}

/// Fails if the file has been removed or replaced, so that the next check opens it afresh.
fn check_health(database: Database, version: usize) -> Result<Health> {
    let diagnostics = database.diagnostics();
    let guard = diagnostics.guard;
    let error = match guard.as_ref().and_then(|guard| guard.probe.clone().err()) {
        Some(error) if error.phase() == Some(Phase::Identity) => return Err(error),
        _ if diagnostics.retired => Some(Error::WriterSettlementUnknown),
        error => error,
    };
    let has_room = guard.as_ref().is_some_and(|guard| guard.has_room);
    Ok(Health {
        condition: match has_room && error.is_none() {
            true => Condition::Ready,
            false => Condition::Refusing,
        },
        guard,
        schema_version: Some(version),
        bytes: fs::metadata(&diagnostics.path).ok().map(|file| file.len()),
        wal_bytes: diagnostics.wal_bytes,
        error,
        database: Some(database),
        ..Health::default()
    })
}

fn is_fatal(error: &Error) -> bool {
    use Error::{DivergedSchema, NewerSchema};
    matches!(error, NewerSchema { .. } | DivergedSchema { .. })
}
