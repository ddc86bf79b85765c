//! How much of a volume is in use, as `df` counts it. A call blocks while the filesystem hangs.

use std::{io, os::fd::OwnedFd};

use awc_sys::{
    mounts::Mount,
    space::{self, Space},
    unmount::{locate, mount_id},
};
use rustix::fs::{CWD, fstatvfs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Usage {
    pub used_bytes: u64,
    pub space: Space,
}

impl Usage {
    pub(super) fn of(mount: &Mount) -> io::Result<Self> {
        let stat = fstatvfs(mount_point(mount)?)?;
        let mut used_bytes = stat.f_blocks.saturating_sub(stat.f_bfree) * stat.f_frsize;
        let mut space = Space::from(stat);
        if mount.filesystem == "btrfs" {
            // `statvfs` leaves out dirty data on btrfs, and `of_mount` takes it off the free space.
            let with_dirty_data = space::of_mount(mount)?;
            used_bytes += space.free_bytes.saturating_sub(with_dirty_data.free_bytes);
            space = with_dirty_data;
        }
        Ok(Self { used_bytes, space })
    }
}

/// Opens the root of `mount`, and never whatever has replaced it at its mount point.
pub(super) fn mount_point(mount: &Mount) -> io::Result<OwnedFd> {
    let root = locate(CWD, &mount.point)?;
    match mount_id(&root)? == mount.id {
        true => Ok(root),
        false => Err(io::Error::other("the volume was unmounted or covered")),
    }
}
