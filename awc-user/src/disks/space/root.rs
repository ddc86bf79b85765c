//! Opens the directories of one mount for a walk, without entering another mount or changing an atime.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
};

use awc_sys::{mounts::Mount, unmount::mount_id};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat2},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use super::{layout::Top, usage::mount_point};

pub(super) const READ_DIRECTORY: OFlags =
    (OFlags::DIRECTORY.union(OFlags::CLOEXEC)).union(OFlags::NOATIME);

pub(super) struct Root {
    /// The top's directory.
    pub directory: OwnedFd,
    pub mount_id: u64,
    /// A private copy of the mount, on which nothing is mounted. Through it the walk finds what other
    /// mounts cover, and does not keep the real mount busy. An unbindable mount cannot be copied.
    copy: Option<OwnedFd>,
}

impl Root {
    /// Returns `None` if the top is a whole mount of a single file.
    pub(super) fn open(Top { mount, inner_path }: &Top) -> io::Result<Option<Self>> {
        let (point, copy) = copy_of(mount)?;
        let beneath = inner_path.strip_prefix(&mount.root).unwrap_or(inner_path);
        let path = Path::new(".").join(beneath);
        let directory = match open_directory(copy.as_ref().unwrap_or(&point), path.as_path()) {
            Err(Errno::NOTDIR) if *inner_path == mount.root => return Ok(None),
            opened => opened?,
        };
        Ok(Some(Self {
            mount_id: mount_id(&directory)?,
            directory,
            copy,
        }))
    }

    pub(super) fn is_private(&self) -> bool {
        self.copy.is_some()
    }
}

fn copy_of(mount: &Mount) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    let point = mount_point(mount)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let copy = open_tree(&point, "", flags).ok();
    Ok((point, copy))
}

/// Fails with `XDEV` at a mount point, without a call to the filesystem that is mounted there.
pub(super) fn open_directory(
    parent: impl AsFd,
    name: impl rustix::path::Arg + Copy,
) -> Result<OwnedFd, Errno> {
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let open = |flags| openat2(&parent, name, flags, Mode::empty(), resolve);
    match open(READ_DIRECTORY) {
        // Without CAP_FOWNER, only a directory's owner may keep its atime.
        Err(Errno::PERM) => open(READ_DIRECTORY - OFlags::NOATIME),
        opened => opened,
    }
}
