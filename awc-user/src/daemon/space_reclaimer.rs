//! Has a filesystem give back the space that it holds for no file, when that space starts to matter.
//! On XFS this is speculative preallocation. On btrfs it is data that was deleted or rewritten before
//! its transaction was committed. Each volume has a thread for this, because it waits for the disk.

use std::{
    io,
    sync::mpsc::{self, SyncSender},
    thread,
    time::Duration,
};

use awc_sys::{btrfs::DataSpace, mounts::Mount, process::spawn_critical, xfs};

/// Space is worth reclaiming once it is more than the free space divided by this.
const FRACTION: u64 = 8;
/// However full a btrfs volume is, less than this is not worth a commit.
const LEAST_BYTES: u64 = 4 << 20;
/// The least time from one request to the next.
const MIN_GAP: Duration = Duration::from_millis(20);

/// The thread ends when this is dropped. It gets the volume's free bytes.
pub(super) struct SpaceReclaimer(Option<SyncSender<u64>>);

impl SpaceReclaimer {
    pub(super) fn start(mount: &Mount) -> io::Result<Self> {
        let point = mount.point.clone();
        let reclaim: fn(&_, u64) -> io::Result<()> = match &*mount.filesystem {
            "xfs" => |point, _| xfs::free_speculative_blocks(point),
            "btrfs" => |point, free| match DataSpace::of(point) {
                Some(data) if data.written_bytes()? > LEAST_BYTES.max(free / FRACTION) => {
                    data.commit()
                }
                _ => Ok(()),
            },
            _ => return Ok(Self(None)),
        };
        let (sender, requests) = mpsc::sync_channel(0);
        spawn_critical("reclaim", move || {
            for free in requests {
                // The filesystem does the same by itself later.
                if let Err(error) = reclaim(&point, free) {
                    tracing::debug!(volume = ?point, %error, "cannot reclaim space");
                }
                thread::sleep(MIN_GAP);
            }
        })?;
        Ok(Self(Some(sender)))
    }

    /// Whether this much preallocation is worth reclaiming.
    pub(super) fn matters(preallocated: u64, free: u64) -> bool {
        preallocated > free / FRACTION
    }

    /// Does nothing while an earlier request is being worked on.
    pub(super) fn request(&self, free: u64) {
        let _ = self.0.as_ref().map(|sender| sender.try_send(free));
    }
}
