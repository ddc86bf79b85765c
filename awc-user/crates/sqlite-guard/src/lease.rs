//! The volume lease: a queue within the process, then an advisory file lock between processes.
//! Only the head of the queue touches the lock files, and the kernel frees them if the process dies.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::fcntl::OFlag;
use nix::sys::stat::fstat;

use crate::queue::{Queue, Turn, lock};
use crate::volume::{FileId, Volume};
use crate::{Phase, Policy, Result};

/// `flock` has no timeout, so a waiter polls.
const POLL: Duration = Duration::from_micros(500);
/// How long after passing the gate a process may retake a free lease without passing it again.
const GATE_PASS: Duration = Duration::from_millis(5);

static SLOTS: Mutex<BTreeMap<PathBuf, Weak<Slot>>> = Mutex::new(BTreeMap::new());

/// The exclusive right to write to one volume, among users of one lock directory.
///
/// It can be moved to another thread and still excludes. Until it is dropped, the thread that took
/// it is the one whose further attempts fail at once.
#[derive(Debug)]
#[must_use = "the lease ends when it is dropped"]
pub struct VolumeLease {
    slot: Arc<Slot>,
    _turn: Turn,
}

impl Drop for VolumeLease {
    fn drop(&mut self) {
        let mut files = lock(&self.slot.files);
        // Closing the file releases its lock too.
        files.take_if(|files| files.lease.unlock().is_err());
    }
}

/// Finds a volume's slot on first use, so that a database that is only read creates no file.
#[derive(Debug, Default)]
pub(crate) struct Locker(OnceLock<Arc<Slot>>);

impl Locker {
    /// The caller then checks that its path is still on `volume`.
    pub(crate) fn acquire(&self, policy: &Policy, volume: &Volume) -> Result<VolumeLease> {
        let deadline = Instant::now() + policy.deadline();
        let slot = self.slot(&policy.lock_dir.value, volume)?;
        let turn = slot.queue.enter(&slot.path, deadline)?;
        slot.lock_file(deadline).map_err(|error| match error {
            TryLockError::WouldBlock => slot.queue.contended(&slot.path),
            TryLockError::Error(cause) => Phase::Lock.error(&slot.path, cause),
        })?;
        Ok(VolumeLease {
            slot: Arc::clone(slot),
            _turn: turn,
        })
    }

    fn slot(&self, dir: &Path, volume: &Volume) -> Result<&Arc<Slot>> {
        if let Some(slot) = self.0.get() {
            return Ok(slot);
        }
        let real = create_dir(dir).and_then(|()| dir.canonicalize());
        let real = real.map_err(|cause| Phase::Lock.error(dir, cause))?;
        let path = real.join(format!("volume-{}.lock", volume.device()));
        let mut slots = lock(&SLOTS);
        slots.retain(|_, slot| slot.strong_count() > 0);
        let slot = slots.get(&path).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Queue::new("the volume lease", 1);
            Arc::new(Slot {
                path: path.clone(),
                queue,
                files: Mutex::default(),
            })
        });
        slots.insert(path, Arc::downgrade(&slot));
        Ok(self.0.get_or_init(|| slot))
    }
}

#[derive(Debug)]
struct Slot {
    path: PathBuf,
    queue: Arc<Queue>,
    files: Mutex<Option<LockFiles>>,
}

#[derive(Debug)]
struct LockFiles {
    lease: File,
    id: FileId,
    /// Held while waiting for `lease`. Without it a process that writes back to back would retake the
    /// lease between another's polls, for ever.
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

impl Slot {
    /// On failure the files are closed, which releases whatever was locked.
    fn lock_file(&self, deadline: Instant) -> Result<(), TryLockError> {
        let mut kept = lock(&self.files);
        loop {
            let mut files = kept
                .take()
                .map_or_else(|| self.open(), Ok)
                .map_err(TryLockError::Error)?;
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
        let open = |path: &Path| {
            File::options()
                .read(true)
                .custom_flags(flags)
                .mode(0o660)
                .open(path)
        };
        let lease = open(&self.path)?;
        let gate = open(&self.path.with_extension("gate"))?;
        Ok(LockFiles {
            id: fstat(&lease)?.into(),
            pass_expires: Instant::now(),
            lease,
            gate,
        })
    }
}

/// Private, because whoever can open a lock file can stop every writer.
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
        self.slot.queue.waiting()
    }
}
