//! Free space and inodes. A call can block for as long as a filesystem hangs.

use std::{io, path::Path};

use rustix::fs::{self, Mode, OFlags, StatVfs};

use super::{mounts::Mount, unmount::mount_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// The bytes that are available to unprivileged users.
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// `None` where the filesystem makes inodes on demand and reports no total.
    pub inodes: Option<Inodes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inodes {
    pub free: u64,
    pub total: u64,
}

impl From<StatVfs> for Space {
    fn from(stat: StatVfs) -> Self {
        Self {
            free_bytes: stat.f_bavail.saturating_mul(stat.f_frsize),
            total_bytes: stat.f_blocks.saturating_mul(stat.f_frsize),
            inodes: (stat.f_files != 0).then_some(Inodes {
                free: stat.f_favail,
                total: stat.f_files,
            }),
        }
    }
}

/// The space of `mount`, never that of whatever has replaced it at its mount point. No
/// descriptor is kept, because that would make unmounting fail.
pub fn of_mount(mount: &Mount) -> io::Result<Space> {
    let root = fs::open(&mount.point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    if mount_id(&root)? != mount.id {
        return Err(io::Error::new(io::ErrorKind::NotFound, "not mounted there"));
    }
    Ok(fs::fstatvfs(&root)?.into())
}

/// The space of the filesystem that holds `path`, or would hold it once it is created.
pub fn beneath(path: &Path) -> Option<Space> {
    (path.ancestors().find_map(|path| fs::statvfs(path).ok())).map(Space::from)
}
