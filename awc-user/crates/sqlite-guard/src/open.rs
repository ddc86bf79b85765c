//! Opening a database. Creating one is a guarded write; opening one that exists writes nothing to
//! it and takes no lease, so it works on a full volume.

use std::{fs, io, path::Path, sync::Arc};

use rusqlite::{Connection, OpenFlags};

use crate::{
    Database, Error, JournalMode, Options, Phase, Policy, Result,
    guard::{DatabaseFile, Guard, Location},
    lease::Locker,
    pool::Pool,
    session::Session,
};

impl Database {
    /// Opens a pool on `path`, whose directory must exist.
    ///
    /// A new database is created in WAL mode, if the guard admits it. An existing one keeps its
    /// journal mode. After an error that [`is_out_of_space`](Error::is_out_of_space), call again later.
    pub fn open(path: impl AsRef<Path>, policy: &Policy) -> Result<Self> {
        Options::new().open(path, policy)
    }

    /// Opens one guarded connection that both reads and writes.
    pub fn open_standalone(path: impl AsRef<Path>, policy: &Policy) -> Result<Self> {
        Options::new().readers(0).open(path, policy)
    }

    /// Opens an existing database for reading. It needs no policy, lease or probe.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().open_read_only(path)
    }

    /// Opens a private database in memory. It needs no policy, lease or probe.
    pub fn open_in_memory() -> Result<Self> {
        let pool = Pool::new(None, None, Options::new().readers(0));
        pool.keep_writer(Session::own(Connection::open_in_memory()?)?);
        let pool = Arc::new(pool);
        Ok(Self { pool })
    }

    /// Opens another database with this one's policy and options.
    ///
    /// A read-only or in-memory database has no policy to hand on, so its sidecar is read-only.
    pub fn open_sidecar(&self, path: impl AsRef<Path>) -> Result<Self> {
        match &self.pool.guard {
            Some(guard) => self.pool.options.open(path, &guard.policy),
            None => (Options::new().exclusive(self.pool.options.exclusive)).open_read_only(path),
        }
    }

    pub(crate) fn open_file(
        path: &Path,
        policy: Option<&Policy>,
        options: &Options,
    ) -> Result<Self> {
        if path == ":memory:" {
            let cause = io::Error::other("that is not a file; use Database::open_in_memory");
            return Err(Phase::Identity.error(path, cause));
        }
        let location = Location::find(path)?;
        if let Some(policy) = policy
            && is_new(&location)?
        {
            create(&location, policy, options)?;
        }
        let file = Arc::new(DatabaseFile::new(location)?);
        let guard = policy.map(|policy| Guard::new(Arc::clone(&file), policy));
        let pool = Pool::new(Some(file), guard.transpose()?, options.clone());
        if policy.is_some() {
            pool.keep_writer(pool.connect_writer()?);
        } else {
            pool.read(|_| Ok::<_, Error>(()))?;
        }
        let pool = Arc::new(pool);
        Ok(Self { pool })
    }
}

/// An empty file counts as new, because a failed creation leaves one.
fn is_new(location: &Location) -> Result<bool> {
    match fs::metadata(&location.path) {
        Ok(metadata) => Ok(metadata.len() == 0),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
        Err(error) => Err(Phase::Identity.error(&location.path, error)),
    }
}

fn create(location: &Location, policy: &Policy, options: &Options) -> Result<()> {
    let _lease = Locker::default().acquire(policy, &location.volume)?;
    location.volume.verify()?;
    if !is_new(location)? {
        return Ok(());
    }
    policy.admit(location.volume.probe()?.available_bytes, 0)?;
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_CREATE;
    let session = options.connect(location, flags, policy.deadline())?;
    let applied = JournalMode::Wal.apply(&session);
    applied.map_err(|error| location.explain(error))
}
