//! The volume lease: a queue within the process, then an advisory file lock between processes.
//! Only the head of the queue touches the lock files, and the kernel frees them if the process dies.

use std::{
    collections::BTreeMap,
    fs::{DirBuilder, File, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock, Weak},
    thread,
    time::{Duration, Instant},
};

use nix::{fcntl::OFlag, sys::stat::fstat};

use crate::{
    Phase, Policy, Result,
    semaphore::{Permit, Semaphore, lock},
    volume::{FileId, Volume},
};

/// `flock` has no timeout, so a waiter polls.
const POLL: Duration = Duration::from_micros(500);
/// How long after passing the gate a process may retake a free lease without passing it again.
const GATE_PASS: Duration = Duration::from_millis(5);

static VOLUME_LOCKS: Mutex<BTreeMap<PathBuf, Weak<VolumeLock>>> = Mutex::new(BTreeMap::new());

/// The exclusive right to write to one volume, among users of one lock directory.
///
/// A lease can be moved to another thread, and stays exclusive. Until it is dropped, a further
/// attempt by the thread that took it fails at once.
#[derive(Debug)]
#[must_use = "the lease ends when it is dropped"]
pub struct VolumeLease {
    shared: Arc<VolumeLock>,
    _permit: Permit,
}

impl Drop for VolumeLease {
    fn drop(&mut self) {
        let mut files = lock(&self.shared.files);
        // Closing the file releases its lock too.
        files.take_if(|files| files.lease.unlock().is_err());
    }
}

/// Finds a volume's lock on first use, so that a database that is only read creates no lock file.
#[derive(Debug, Default)]
pub(crate) struct Locker(OnceLock<Arc<VolumeLock>>);

impl Locker {
    /// Takes the lease. The caller must then check that its path is still on `volume`.
    pub(crate) fn acquire(&self, policy: &Policy, volume: &Volume) -> Result<VolumeLease> {
        let deadline = Instant::now() + policy.deadline();
        let shared = self.find_lock(&policy.lock_dir.value, volume)?;
        let permit = shared.semaphore.acquire(&shared.path, deadline)?;
        shared.lock_file(deadline).map_err(|error| match error {
            TryLockError::WouldBlock => shared.semaphore.contended(&shared.path),
            TryLockError::Error(cause) => Phase::Lock.error(&shared.path, cause),
        })?;
        Ok(VolumeLease {
            shared: Arc::clone(shared),
            _permit: permit,
        })
    }

    fn find_lock(&self, dir: &Path, volume: &Volume) -> Result<&Arc<VolumeLock>> {
        if let Some(shared) = self.0.get() {
            return Ok(shared);
        }
        let real = create_dir(dir).and_then(|()| dir.canonicalize());
        let real = real.map_err(|cause| Phase::Lock.error(dir, cause))?;
        let path = real.join(format!("volume-{}.lock", volume.device()));
        let mut locks = lock(&VOLUME_LOCKS);
        locks.retain(|_, shared| shared.strong_count() > 0);
        let shared = locks.get(&path).and_then(Weak::upgrade).unwrap_or_else(|| {
            let semaphore = Semaphore::new("the volume lease", 1);
            Arc::new(VolumeLock {
                path: path.clone(),
                semaphore,
                files: Mutex::default(),
            })
        });
        locks.insert(path, Arc::downgrade(&shared));
        Ok(self.0.get_or_init(|| shared))
    }
}

#[derive(Debug)]
struct VolumeLock {
    path: PathBuf,
    semaphore: Arc<Semaphore>,
    files: Mutex<Option<LockFiles>>,
}

#[derive(Debug)]
struct LockFiles {
    lease: File,
    id: FileId,
    /// Locked while waiting for `lease`. Without this gate, a process that writes back to back
    /// would always retake the lease between another process's polls.
    gate: File,
    pass_expires: Instant,
}

impl LockFiles {
    /// Returns whether the file is still at `path`: a lock on a deleted file excludes nobody.
    fn lock(&mut self, path: &Path, deadline: Instant) -> Result<bool, TryLockError> {
        if Instant::now() < self.pass_expires && self.lease.try_lock().is_ok() {
            return Ok(fstat(&self.lease).is_ok_and(|stat| stat.st_nlink > 0));
        }
        lock_by(&self.gate, deadline)?;
        let locked = lock_by(&self.lease, deadline);
        self.gate.unlock().map_err(TryLockError::Error)?;
        self.pass_expires = Instant::now() + GATE_PASS;
        locked.map(|()| FileId::of(path).is_ok_and(|id| id == self.id))
    }
}

impl VolumeLock {
    /// On failure the files are closed, which releases whatever was locked.
    fn lock_file(&self, deadline: Instant) -> Result<(), TryLockError> {
        let mut kept = lock(&self.files);
        loop {
            let opened = kept.take().map_or_else(|| self.open(), Ok);
            let mut files = opened.map_err(TryLockError::Error)?;
            if files.lock(&self.path, deadline)? {
                *kept = Some(files);
                return Ok(());
            }
            if Instant::now() >= deadline {
                return Err(TryLockError::WouldBlock);
            }
        }
    }

    fn open(&self) -> io::Result<LockFiles> {
        self.path.parent().map_or(Ok(()), create_dir)?;
        // Reading is enough to lock, so a group can share a directory under the usual umask.
        let flags = (OFlag::O_CREAT | OFlag::O_NOFOLLOW).bits();
        let mut options = File::options();
        options.read(true).custom_flags(flags).mode(0o660);
        let lease = options.open(&self.path)?;
        let gate = options.open(self.path.with_extension("gate"))?;
        Ok(LockFiles {
            id: fstat(&lease)?.into(),
            pass_expires: Instant::now(),
            lease,
            gate,
        })
    }
}

/// The directory is private, because whoever can open a lock file can stop every writer.
fn create_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

fn lock_by(file: &File, deadline: Instant) -> Result<(), TryLockError> {
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => thread::sleep(POLL),
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
impl VolumeLease {
    pub(crate) fn waiting(&self) -> usize {
        self.shared.semaphore.waiting()
    }
}
