//! Opens the database, again and again until that works, and publishes how it is. Everything here
//! can block for as long as the disk hangs.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    sync::Arc,
};

use awc_sqlite_guard::{Database, Error, Phase, Policy, Result};
use tokio::sync::watch;

use super::{Condition, Health, Settings, State, database_options, explain_lock, schema};
use awc_sys::process::monotonic;

/// The guard's own default.
const MAX_DEFAULT_RESERVE: u64 = 1 << 30;

pub(crate) struct Keeper {
    settings: Settings,
    health: watch::Sender<Arc<Health>>,
}

impl Keeper {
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

    /// Fails if the database belongs to another version of the daemon. It writes nothing, and needs
    /// no policy.
    pub(crate) fn check_version(&self) -> Result<()> {
        let opened = database_options().open_read_only(&self.settings.path);
        match opened.and_then(|database| database.migrate(&schema::migrations())) {
            Err(error) if is_fatal(&error) => Err(error),
            _ => Ok(()),
        }
    }

    /// Opens the database if it is not open, and looks at it. `state_dir` is whether the daemon
    /// holds that directory. Fails only if trying again cannot help.
    pub(crate) fn tend(&self, state_dir: io::Result<()>, emergency_bytes: u64) -> Result<()> {
        let before = self.health.borrow().clone();
        let policy = match &before.policy {
            Some(policy) => policy.clone(),
            // Below the ladder's last level, so that the daemon can still record reaching it.
            None => (self.settings.guard.clone())
                .default_reserve_bytes(MAX_DEFAULT_RESERVE.min(emergency_bytes / 2))
                .resolve()?,
        };
        let open = before.database.clone().zip(before.schema_version);
        let opened = (state_dir.map_err(Error::aborted))
            .and_then(|()| open.map_or_else(|| self.open(&policy), Ok));
        let mut health = match opened.and_then(|(database, version)| look(database, version)) {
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
        let Settings { path, .. } = &self.settings;
        if let Some(dir) = path.parent() {
            // Private, because it holds every tenant's records.
            (DirBuilder::new().recursive(true).mode(0o700).create(dir))
                .map_err(|error| Error::aborted(format!("cannot create {dir:?}: {error}")))?;
        }
        let database = database_options()
            .wal_target_bytes(self.settings.wal_target_bytes)
            .wal_max_bytes(self.settings.wal_max_bytes)
            .open(path, policy)
            .map_err(explain_lock)?;
        let version = database.migrate(&schema::migrations())?;
        // The lock files are made on first use, which must not be when no inode is left.
        drop(path.parent().map(|dir| policy.lease(dir)));
        Ok((database, version))
    }
}

/// Fails if the file has been removed or replaced, so that it is opened afresh.
fn look(database: Database, version: usize) -> Result<Health> {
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
    matches!(
        error,
        Error::NewerSchema { .. } | Error::DivergedSchema { .. }
    )
}
