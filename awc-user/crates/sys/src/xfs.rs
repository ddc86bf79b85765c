//! Asks XFS to give back the space that it has preallocated by itself.

use std::{fs::File, io, os::fd::AsRawFd, path::Path};

use nix::{
    errno::Errno,
    sys::statfs::{XFS_SUPER_MAGIC, fstatfs},
};

const FREE_EOFBLOCKS: libc::Ioctl = libc::_IOR::<EofBlocks>(b'X' as u32, 58);
const VERSION: u32 = 1;
/// Waits for each file's lock, and does not skip files with dirty pages.
const SYNC: u32 = 1;

/// `struct xfs_fs_eofblocks`, without a filter.
#[repr(C, align(8))]
struct EofBlocks {
    version: u32,
    flags: u32,
    rest: [u8; 120],
}

/// Does at once what XFS does every five minutes, for the filesystem that holds `directory`. No
/// file's content changes, and space from `fallocate` stays. This needs `CAP_SYS_ADMIN`.
pub fn free_speculative_blocks(directory: &Path) -> io::Result<()> {
    let directory = File::open(directory)?;
    if fstatfs(&directory)?.filesystem_type() != XFS_SUPER_MAGIC {
        return Err(io::ErrorKind::NotFound.into());
    }
    let mut request = EofBlocks {
        version: VERSION,
        flags: SYNC,
        rest: [0; _],
    };
    // SAFETY: the descriptor is on XFS, where this request takes a struct of this size.
    Errno::result(unsafe { libc::ioctl(directory.as_raw_fd(), FREE_EOFBLOCKS, &raw mut request) })?;
    Ok(())
}
