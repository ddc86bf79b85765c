//! Gives a file a named dentry before the kernel finishes decoding its file handle.
//!
//! overlayfs finds the original of an edited file by its handle. If the original has no dentry,
//! the kernel asks for `.` and makes a dentry with no name and no parent. overlayfs revalidates
//! that dentry at every later lookup, and since Linux 6.16 FUSE rejects it without asking the
//! server. The edited file then gives ESTALE for as long as overlayfs has it cached.
//!
//! The kernel prefers a dentry that exists. So before the server answers `.`, it has the same node
//! looked up as `node-<id>` in the connection's root directory. That name is the node's alias.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use awc_sys::fuse_client::{CachedDentry, cache_dentry};
use tokio::sync::{Semaphore, oneshot};

const PREFIX: &str = "node-";
/// The limit for each connection, because a lookup takes a thread and a child process.
const LOOKUPS_AT_ONCE: usize = 8;
/// How long an alias is protected from reclaim, so that the waiting process has time to run.
const HOLD: Duration = Duration::from_millis(250);

/// Each held alias takes a descriptor. An alias without a permit is only the newest cached dentry.
static HELD: Semaphore = Semaphore::const_new(256);

/// The FUSE node id that an alias stands for.
pub(super) fn parse(name: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?;
    u64::from_str_radix(digits, 16).ok()
}

pub(super) struct Aliases {
    mount_point: PathBuf,
    lookups: Semaphore,
}

impl Aliases {
    pub(super) fn new(mount_point: &Path) -> Self {
        Self {
            mount_point: mount_point.into(),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
        }
    }

    /// Looks up the node's alias. That sends the server a request, so the caller must hold no slot.
    pub(super) async fn look_up(&self, node: u64) -> io::Result<()> {
        let _permit = self.lookups.acquire().await;
        let path = self.mount_point.join(format!("{PREFIX}{node:x}"));
        let (done, outcome) = oneshot::channel();
        // Not on the blocking pool: the answer to this lookup may need a thread of that pool.
        (thread::Builder::new().name("lower-alias".into()))
            .spawn(move || done.send(cache_dentry(&path)))?;
        match outcome.await.map_err(io::Error::other)? {
            Ok(dentry) => hold(dentry),
            // A directory has no alias, and neither has a connection that was unmounted by hand.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn hold(dentry: CachedDentry) {
    if let Ok(permit) = HELD.try_acquire() {
        tokio::spawn(async move {
            tokio::time::sleep(HOLD).await;
            drop((dentry, permit));
        });
    }
}
