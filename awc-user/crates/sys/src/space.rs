//! Free space and inodes. A call can block for as long as a filesystem hangs.

use std::{io, path::Path};

use rustix::fs::{self, Mode, OFlags, StatVfs};

use super::{btrfs, mounts::Mount, tree::path_of, unmount::mount_id};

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
    of_path(&path_of(&root))
}

/// The space of the filesystem that holds `path`, or would hold it once it is created.
pub fn beneath(path: &Path) -> Option<Space> {
    path.ancestors().find_map(|path| of_path(path).ok())
}

/// The space of the filesystem that holds a directory. On btrfs, `statvfs` counts data only once its
/// transaction has been committed, so the data that is on its way to the disk is taken off here.
pub fn of_path(path: &Path) -> io::Result<Space> {
    let stat = fs::statvfs(path)?;
    // btrfs reports no total of inodes, which spares most filesystems the question.
    let Some(data) = (stat.f_files == 0)
        .then(|| btrfs::DataSpace::of(path))
        .flatten()
    else {
        return Ok(stat.into());
    };
    // Data that is committed between two of these reads must not be counted twice.
    let before = data.uncommitted_bytes()?;
    let mut space = Space::from(fs::statvfs(path)?);
    let uncommitted = before.min(data.uncommitted_bytes()?);
    space.free_bytes = space.free_bytes.saturating_sub(uncommitted);
    Ok(space)
}
