//! What the kernel recorded about the other end of a Unix socket when it connected.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

/// The peer's supplementary groups.
pub(crate) fn groups(socket: impl AsFd) -> io::Result<Vec<u32>> {
    let mut groups = Vec::<u32>::new();
    loop {
        let mut bytes = libc::socklen_t::try_from(groups.len() * 4).map_err(io::Error::other)?;
        // SAFETY: the kernel writes at most `bytes` bytes, which is the size of `groups`.
        let result = unsafe {
            libc::getsockopt(
                socket.as_fd().as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &raw mut bytes,
            )
        };
        if result == 0 {
            return Ok(groups);
        }
        let error = io::Error::last_os_error();
        if error.raw_os_error() != Some(libc::ERANGE) {
            return Err(error);
        }
        // The kernel has said how much it needs, and the list never changes.
        groups.resize(bytes as usize / 4, 0);
    }
}
