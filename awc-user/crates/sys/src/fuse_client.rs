//! File operations that the daemon makes on its own FUSE mounts, for their effect on the kernel's
//! state. Each runs in a child process, for the reason that [`in_child`] gives, and blocks until
//! the server has answered.

use std::{
    ffi::CString,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, net::UnixStream},
    },
    path::Path,
};

use rustix::{
    fs::{self, AtFlags, Mode, OFlags, StatxFlags},
    net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
};

use super::isolation::in_child;

/// Keeps one dentry in the kernel's cache until it is dropped.
pub struct CachedDentry {
    /// An `O_PATH` descriptor of the dentry waits in this socket, and is never received.
    _socket: UnixStream,
}

/// Looks `path` up without following a symlink at its end.
pub fn cache_dentry(path: &Path) -> io::Result<CachedDentry> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let (sender, receiver) = UnixStream::pair()?;
    let open_and_send = || {
        let file = fs::open(&*path, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())?;
        let files = [file.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let data = [IoSlice::new(b"d")];
        net::sendmsg(&sender, &data, &mut control, SendFlags::NOSIGNAL)
    };
    // SAFETY: these are system calls on a string that needs no copy and on buffers on the stack.
    unsafe { in_child([sender.as_fd()], open_and_send) }??;
    Ok(CachedDentry { _socket: receiver })
}

/// Makes the kernel send OPENDIR, OPEN, STATX and FLUSH for the regular file `name` in `directory`.
pub fn open_stat_and_close(directory: &Path, name: &str) -> io::Result<()> {
    let directory = CString::new(directory.as_os_str().as_bytes())?;
    let name = CString::new(name)?;
    let touch = || {
        let directory = fs::open(&*directory, OFlags::DIRECTORY, Mode::empty())?;
        let file = fs::openat(&directory, &*name, OFlags::RDONLY, Mode::empty())?;
        fs::statx(&file, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME).map(drop)
    };
    // SAFETY: these are system calls on strings that need no copy.
    Ok(unsafe { in_child([], touch) }??)
}
