//! What btrfs says in sysfs about the space for a filesystem's data.

use std::{
    fs, io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs};
use rustix::fs::{Mode, OFlags};

/// `BTRFS_IOC_FS_INFO`, which any user may call.
const FS_INFO: libc::Ioctl = 0x8400_941f_u32 as libc::Ioctl;

/// `struct btrfs_ioctl_fs_info_args`.
#[repr(C)]
struct FsInfo {
    devices: [u64; 2],
    uuid: [u8; 16],
    rest: [u8; 992],
}

/// The directory `/sys/fs/btrfs/UUID/allocation/data`.
pub(crate) struct DataSpace(PathBuf);

impl DataSpace {
    /// Returns `None` unless `directory` is on btrfs, and sysfs shows that filesystem.
    pub(crate) fn of(directory: &Path) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(directory, flags, Mode::empty()).ok()?;
        (fstatfs(&directory).ok()?.filesystem_type() == BTRFS_SUPER_MAGIC).then_some(())?;
        let mut info = FsInfo {
            devices: [0; _],
            uuid: [0; _],
            rest: [0; _],
        };
        // SAFETY: the descriptor is on btrfs, where this request fills a struct of this size.
        (unsafe { libc::ioctl(directory.as_raw_fd(), FS_INFO, &raw mut info) } == 0)
            .then_some(())?;
        let digits = format!("{:032x}", u128::from_be_bytes(info.uuid));
        let uuid = [0..8, 8..12, 12..16, 16..20, 20..32]
            .map(|part| &digits[part])
            .join("-");
        let data = PathBuf::from(format!("/sys/fs/btrfs/{uuid}/allocation/data"));
        data.exists().then_some(Self(data))
    }

    /// The bytes of dirty pages, and of extents that are written but not yet committed.
    pub(crate) fn uncommitted_bytes(&self) -> io::Result<u64> {
        let read = |name| {
            let text = fs::read_to_string(self.0.join(name))?;
            text.trim().parse::<u64>().map_err(io::Error::other)
        };
        Ok(read("bytes_may_use")? + read("bytes_reserved")?)
    }
}
