//! Admits writes to one database file. In one process, every path to a file has the same policy.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rusqlite::ErrorCode;

use crate::{
    Error, Phase, Policy, Result, SettingsError, VolumeLease,
    lease::Locker,
    semaphore::lock,
    volume::{FileId, Volume},
};

/// A filesystem can fail an allocation while it still reports a few free blocks.
const NEARLY_FULL_BYTES: u64 = 1 << 20;

/// An open file's policy, and the path by which the file was first opened.
type Registration = (Policy, PathBuf);
static REGISTRATIONS: Mutex<BTreeMap<FileId, Weak<Registration>>> = Mutex::new(BTreeMap::new());

/// Where a database is, or will be.
#[derive(Debug)]
pub(crate) struct Location {
    given: PathBuf,
    /// The path with symlinks resolved. SQLite puts the log in its directory, so that is probed.
    pub(crate) path: PathBuf,
    pub(crate) volume: Volume,
}

impl Location {
    pub(crate) fn find(path: &Path) -> Result<Self> {
        let failed = |cause| Phase::Identity.error(path, cause);
        let given = std::path::absolute(path).map_err(failed)?;
        let real = match (given.parent(), given.file_name()) {
            (Some(dir), Some(name)) if !given.is_symlink() => {
                dir.canonicalize().map(|dir| dir.join(name))
            }
            _ => given.canonicalize(),
        };
        let real = real.map_err(failed)?;
        let dir = real.parent().filter(|_| !real.is_dir());
        let volume =
            Volume::capture(dir.ok_or_else(|| failed(io::ErrorKind::IsADirectory.into()))?)?;
        Ok(Self {
            given,
            path: real,
            volume,
        })
    }

    pub(crate) fn wal_path(&self) -> PathBuf {
        let mut wal = self.path.clone().into_os_string();
        wal.push("-wal");
        wal.into()
    }

    pub(crate) fn wal_bytes(&self) -> io::Result<u64> {
        match fs::metadata(self.wal_path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
            other => Ok(other?.len()),
        }
    }

    /// Names the real cause when SQLite reports a full volume as "cannot open" or "I/O error".
    pub(crate) fn explain(&self, error: Error) -> Error {
        use ErrorCode::{CannotOpen, SystemIoFailure};
        let Error::Sqlite(cause) = &error else {
            return error;
        };
        let code = cause.sqlite_error_code();
        if !matches!(code, Some(CannotOpen | SystemIoFailure)) {
            return error;
        }
        let resource = match self.volume.probe() {
            Ok(space) if space.available_bytes < NEARLY_FULL_BYTES => "bytes",
            Ok(space) if space.available_inodes == Some(0) => "inodes",
            _ => return error,
        };
        Error::VolumeExhausted {
            path: self.path.clone(),
            resource,
            cause: Arc::clone(cause),
        }
    }
}

/// A database file, pinned to the inode it had when it was opened.
#[derive(Debug)]
pub(crate) struct DatabaseFile {
    pub(crate) location: Location,
    id: FileId,
}

impl DatabaseFile {
    pub(crate) fn new(location: Location) -> Result<Self> {
        Ok(Self {
            id: FileId::of(&location.path)?,
            location,
        })
    }

    pub(crate) fn verify(&self) -> Result<()> {
        self.verify_file()?;
        // The same file linked into a new directory would get a second log.
        self.location.volume.verify()
    }

    /// Checks the file's inode and device. That is enough before a probe, which checks the
    /// directory.
    fn verify_file(&self) -> Result<()> {
        let Location { given, path, .. } = &self.location;
        if given.as_os_str() != path.as_os_str() {
            self.id.verify(given)?;
        }
        self.id.verify(path)
    }
}

#[derive(Debug)]
pub(crate) struct Guard {
    pub(crate) file: Arc<DatabaseFile>,
    registration: Arc<Registration>,
    /// This opener's own copy. Its values equal those in `registration`, but its sources may not.
    pub(crate) policy: Policy,
    locker: Locker,
    pub(crate) refusals: AtomicU64,
}

impl Guard {
    pub(crate) fn new(file: Arc<DatabaseFile>, policy: &Policy) -> Result<Self> {
        let path = &file.location.given;
        let registration = {
            let mut registrations = lock(&REGISTRATIONS);
            registrations.retain(|_, registration| registration.strong_count() > 0);
            let registration = registrations.get(&file.id).and_then(Weak::upgrade);
            let registration =
                registration.unwrap_or_else(|| Arc::new((policy.clone(), path.clone())));
            registrations.insert(file.id, Arc::downgrade(&registration));
            registration
        };
        let (locker, refusals) = Default::default();
        let guard = Self {
            file,
            registration,
            policy: policy.clone(),
            locker,
            refusals,
        };
        let (first, other) = &*guard.registration;
        if let Some(key) = first.difference(policy) {
            let (path, other) = (guard.file.location.given.clone(), other.clone());
            return Err(SettingsError::PolicyConflict { path, other, key }.into());
        }
        Ok(guard)
    }

    pub(crate) fn lease(&self) -> Result<VolumeLease> {
        let volume = &self.file.location.volume;
        let lease = self.locker.acquire(&self.policy, volume)?;
        self.file.verify_file().map(|()| lease)
    }

    /// Samples free space. The answer holds only while the caller holds the lease.
    pub(crate) fn sample(&self, headroom_bytes: u64) -> Result<()> {
        let space = self.file.location.volume.probe()?;
        self.policy.admit(space.available_bytes, headroom_bytes)
    }

    pub(crate) fn admit(&self, headroom_bytes: u64) -> Result<()> {
        self.sample(headroom_bytes).inspect_err(|error| {
            let is_refusal = matches!(error, Error::CapacityRefused { .. });
            self.refusals.fetch_add(is_refusal.into(), Relaxed);
        })
    }

    /// VACUUM writes a whole copy of the database before it frees anything.
    pub(crate) fn vacuum_headroom(&self) -> Result<u64> {
        let location = &self.file.location;
        let size = || {
            let file_bytes = fs::metadata(&location.path)?.len();
            Ok(file_bytes.saturating_add(location.wal_bytes()?))
        };
        size().map_err(|cause| Phase::Probe.error(&location.path, cause))
    }
}
