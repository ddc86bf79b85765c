//! Project quotas, which ext4 and XFS have. Each call takes any open file of the filesystem, and
//! blocks for as long as the filesystem hangs.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use nix::errno::Errno;

const PRJQUOTA: i32 = 2;
const Q_XGETQSTATV: i32 = (b'X' as i32) << 8 | 8;
const FS_QUOTA_PDQ_ENFD: u16 = 1 << 5;
/// The unit of a limit on space.
const QUOTA_BLOCK: u64 = 1024;

const FS_IOC_FSGETXATTR: libc::Ioctl = libc::_IOR::<FsXattr>(b'X' as u32, 31);
const FS_IOC_FSSETXATTR: libc::Ioctl = libc::_IOW::<FsXattr>(b'X' as u32, 32);
const FS_XFLAG_PREALLOC: u32 = 0x2;
const FS_XFLAG_PROJINHERIT: u32 = 0x200;

/// `struct fs_quota_statv`.
#[repr(C, align(8))]
struct QuotaState {
    version: u8,
    padding: u8,
    flags: u16,
    rest: [u8; 156],
}

/// `struct if_dqblk`.
#[repr(C)]
#[derive(Default)]
pub struct Quota {
    hard_blocks: u64,
    soft_blocks: u64,
    pub bytes: u64,
    hard_inodes: u64,
    soft_inodes: u64,
    pub inodes: u64,
    grace_times: [u64; 2],
    valid: u32,
}

impl Quota {
    /// The limits on blocks and on inodes, each the greater of soft and hard. Zero means no limit.
    pub fn limits(&self) -> (u64, u64) {
        let blocks = self.hard_blocks.max(self.soft_blocks);
        (blocks, self.hard_inodes.max(self.soft_inodes))
    }
}

/// `struct fsxattr`.
#[repr(C)]
#[derive(Default)]
struct FsXattr {
    flags: u32,
    extents: [u32; 2],
    project: u32,
    rest: [u32; 3],
}

/// Whether the filesystem refuses writes that would exceed a project's limit.
pub fn are_enforced(file: impl AsFd) -> bool {
    let mut state = QuotaState {
        version: 1,
        padding: 0,
        flags: 0,
        rest: [0; _],
    };
    // SAFETY: this command takes an `fs_quota_statv`.
    let asked = unsafe { quotactl(file, Q_XGETQSTATV, 0, &mut state) };
    asked.is_ok() && state.flags & FS_QUOTA_PDQ_ENFD != 0
}

pub fn usage(file: impl AsFd, project: u32) -> io::Result<Quota> {
    let mut quota = Quota::default();
    // SAFETY: this command takes an `if_dqblk`.
    match unsafe { quotactl(file, libc::Q_GETQUOTA, project, &mut quota) } {
        // XFS has no record of a project that has neither files nor limits.
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(quota),
    }
}

pub fn limit(
    file: impl AsFd,
    project: u32,
    bytes: Option<u64>,
    inodes: Option<u64>,
) -> io::Result<()> {
    // To the kernel zero means no limit.
    let mut quota = Quota {
        hard_blocks: bytes.map_or(0, |bytes| (bytes / QUOTA_BLOCK).max(1)),
        hard_inodes: inodes.map_or(0, |inodes| inodes.max(1)),
        valid: libc::QIF_LIMITS,
        ..Quota::default()
    };
    // SAFETY: this command takes an `if_dqblk`.
    unsafe { quotactl(file, libc::Q_SETQUOTA, project, &mut quota) }
}

/// The project that a file or a directory is in.
pub fn of(file: impl AsFd) -> io::Result<u32> {
    Ok(ioctl(file, FS_IOC_FSGETXATTR, FsXattr::default())?.project)
}

/// Whether a program has preallocated space for a file on XFS, as by `fallocate`.
pub fn is_preallocated(file: impl AsFd) -> io::Result<bool> {
    Ok(ioctl(file, FS_IOC_FSGETXATTR, FsXattr::default())?.flags & FS_XFLAG_PREALLOC != 0)
}

/// Puts one file in a project.
pub fn assign(file: impl AsFd, project: u32) -> io::Result<()> {
    assign_with_flags(file, project, 0)
}

/// Puts a directory in a project, along with everything that is created in it from now on.
pub fn assign_tree(directory: impl AsFd, project: u32) -> io::Result<()> {
    assign_with_flags(directory, project, FS_XFLAG_PROJINHERIT)
}

fn assign_with_flags(file: impl AsFd, project: u32, flags: u32) -> io::Result<()> {
    let mut attrs = ioctl(&file, FS_IOC_FSGETXATTR, FsXattr::default())?;
    attrs.flags |= flags;
    attrs.project = project;
    ioctl(file, FS_IOC_FSSETXATTR, attrs).map(drop)
}

/// Gets or sets a file's attributes.
fn ioctl(file: impl AsFd, request: libc::Ioctl, mut attrs: FsXattr) -> io::Result<FsXattr> {
    // SAFETY: both requests that this file names take an `fsxattr`.
    Errno::result(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request, &raw mut attrs) })?;
    Ok(attrs)
}

/// # Safety
///
/// `T` must be the struct that `command` takes.
unsafe fn quotactl<T>(file: impl AsFd, command: i32, id: u32, arg: &mut T) -> io::Result<()> {
    let (file, command) = (file.as_fd().as_raw_fd(), libc::QCMD(command, PRJQUOTA));
    // SAFETY: the kernel reads or fills one `T`.
    let status = unsafe { libc::syscall(libc::SYS_quotactl_fd, file, command, id, &raw mut *arg) };
    Ok(Errno::result(status).map(drop)?)
}
