//! Inodes identified by file handle, which unlike a path survives renames and has no depth limit.

use std::{
    ffi::CStr,
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd},
};

use nix::errno::Errno;
use rustix::fs::OFlags;

const MAX_HANDLE_BYTES: u32 = 128;
const F_SETSIG: i32 = 10;

/// `struct file_handle`, with room for any handle.
#[repr(C)]
struct RawHandle {
    length: u32,
    kind: i32,
    bytes: [u8; MAX_HANDLE_BYTES as usize],
}

/// A file handle. Unlike an inode number, it is not reused once its file has been deleted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    kind: i32,
    bytes: Box<[u8]>,
}

impl Inode {
    /// The inode of `name` in `directory`. A symlink is not followed.
    pub fn at(directory: impl AsFd, name: &CStr) -> io::Result<Self> {
        let mut raw = RawHandle {
            length: MAX_HANDLE_BYTES,
            kind: 0,
            bytes: [0; _],
        };
        let (directory, mut mount) = (directory.as_fd().as_raw_fd(), 0);
        // SAFETY: `raw` is a `file_handle` followed by the room that it announces.
        let status = unsafe {
            let handle = (&raw mut raw).cast();
            libc::name_to_handle_at(directory, name.as_ptr(), handle, &raw mut mount, 0)
        };
        Errno::result(status)?;
        Ok(Self {
            kind: raw.kind,
            bytes: raw.bytes[..raw.length as usize].into(),
        })
    }

    /// An identity for a file in a tar, which is on no filesystem. It cannot be opened.
    pub fn placeholder(number: u64) -> Self {
        Self {
            kind: -1,
            bytes: number.to_le_bytes().into(),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns `None` if the file has been deleted. `beside` is any file on the same filesystem.
    pub fn open(&self, beside: impl AsFd, flags: OFlags) -> io::Result<Option<File>> {
        let mut raw = RawHandle {
            length: u32::try_from(self.bytes.len()).expect("it came from a `RawHandle`"),
            kind: self.kind,
            bytes: [0; _],
        };
        raw.bytes[..self.bytes.len()].copy_from_slice(&self.bytes);
        let flags = (flags | OFlags::CLOEXEC).bits().cast_signed();
        let beside = beside.as_fd().as_raw_fd();
        // SAFETY: `raw` is a `file_handle` followed by the bytes that it announces.
        let fd = unsafe { libc::open_by_handle_at(beside, (&raw mut raw).cast(), flags) };
        match Errno::result(fd) {
            // SAFETY: the call has just returned this descriptor, and nothing else owns it.
            Ok(fd) => Ok(Some(unsafe { File::from_raw_fd(fd) })),
            Err(Errno::ESTALE | Errno::ENOENT) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Whether anybody may have the file open or mapped for writing: the kernel grants a read lease
/// only if nobody has.
pub fn may_have_writers(file: &File) -> bool {
    // SAFETY: each of the commands below takes an integer.
    let control = |command, value: i32| unsafe { libc::fcntl(file.as_raw_fd(), command, value) };
    // An open while the lease is held signals us: by default with SIGIO, which is fatal.
    control(F_SETSIG, libc::SIGURG) < 0
        || control(libc::F_SETLEASE, libc::F_RDLCK) < 0
        || control(libc::F_SETLEASE, libc::F_UNLCK) < 0
}

/// Whether the first store through a new shared mapping moves a file's ctime. On tmpfs it need not.
pub fn mmap_writes_update_ctime(file: impl AsFd) -> io::Result<bool> {
    use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs};
    let kind = fstatfs(file)?.filesystem_type();
    Ok([EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC].contains(&kind))
}
