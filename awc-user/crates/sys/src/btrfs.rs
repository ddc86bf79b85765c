//! The space for a btrfs filesystem's data, as far as `statvfs` does not show it.

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs},
};
use rustix::fs::{Mode, OFlags};

/// `BTRFS_IOC_FS_INFO`, which any user may call.
const FS_INFO: libc::Ioctl = libc::_IOR::<FsInfo>(0x94, 31);
const START_SYNC: libc::Ioctl = libc::_IOR::<u64>(0x94, 24);
const WAIT_SYNC: libc::Ioctl = libc::_IOW::<u64>(0x94, 22);

/// `struct btrfs_ioctl_fs_info_args`.
#[repr(C)]
struct FsInfo {
    devices: [u64; 2],
    uuid: [u8; 16],
    rest: [u8; 992],
}

/// This keeps the filesystem from being unmounted, so it must not be kept.
pub struct DataSpace {
    directory: OwnedFd,
    /// `/sys/fs/btrfs/UUID/allocation/data`.
    sysfs: PathBuf,
}

impl DataSpace {
    /// Returns `None` unless `directory` is on btrfs, and sysfs shows that filesystem.
    pub fn of(directory: &Path) -> Option<Self> {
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
        let sysfs = PathBuf::from(format!("/sys/fs/btrfs/{uuid}/allocation/data"));
        sysfs.exists().then_some(Self { directory, sysfs })
    }

    /// The bytes of dirty pages, and [`Self::written_bytes`].
    pub(crate) fn uncommitted_bytes(&self) -> io::Result<u64> {
        Ok(self.read("bytes_may_use")? + self.written_bytes()?)
    }

    /// The bytes of the extents that were written since the last commit, even those deleted since.
    pub fn written_bytes(&self) -> io::Result<u64> {
        self.read("bytes_reserved")
    }

    /// Commits the running transaction, as btrfs does every 30 s. Dirty pages are not written.
    pub fn commit(&self) -> io::Result<()> {
        let mut transaction = 0_u64;
        for request in [START_SYNC, WAIT_SYNC] {
            // SAFETY: the descriptor is on btrfs, where these requests fill and read one `u64`.
            Errno::result(unsafe {
                libc::ioctl(self.directory.as_raw_fd(), request, &raw mut transaction)
            })?;
        }
        Ok(())
    }

    fn read(&self, name: &str) -> io::Result<u64> {
        let text = fs::read_to_string(self.sysfs.join(name))?;
        text.trim().parse().map_err(io::Error::other)
    }
}
