//! Ways to write a filesystem's changes out that leave other users' dirty pages alone.

use std::{fs::File, io, os::fd::AsRawFd};

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs};

/// `BTRFS_IOC_START_SYNC` and `BTRFS_IOC_WAIT_SYNC`. Each takes a transaction's number.
const START_COMMIT: libc::Ioctl = 0x8008_9418;
const WAIT_FOR_COMMIT: libc::Ioctl = 0x4008_9416;

/// Starts writing the file's dirty pages, and does not wait for them.
pub fn start(file: &File) -> io::Result<()> {
    // SAFETY: the call takes a descriptor and three integers.
    check(unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) })
}

/// On btrfs, commits every change to metadata so far. An fsync there saves only its own inode,
/// where ext4 and XFS commit all that came before it in their journals.
pub fn commit_btrfs_metadata(directory: &File) -> io::Result<()> {
    if fstatfs(directory)?.filesystem_type() != BTRFS_SUPER_MAGIC {
        return Ok(());
    }
    let mut transaction = 0_u64;
    for request in [START_COMMIT, WAIT_FOR_COMMIT] {
        // SAFETY: the first request writes one `u64`, and the second reads it.
        check(unsafe { libc::ioctl(directory.as_raw_fd(), request, &raw mut transaction) })?;
    }
    Ok(())
}

fn check(status: i32) -> io::Result<()> {
    Ok(nix::errno::Errno::result(status).map(drop)?)
}
