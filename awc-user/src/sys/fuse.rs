//! Mounts and unmounts FUSE connections. Nothing here sends the server a request.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    path::Path,
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, umount2},
    sched::{CloneFlags, unshare},
};
use tokio::io::{Interest, unix::AsyncFd};

/// An aborted connection reports only an error.
pub(crate) const REQUEST_OR_END: Interest = Interest::READABLE.add(Interest::ERROR);

/// Mounts read-only, with the kernel checking permissions. The current runtime polls the device.
pub(crate) fn mount(path: &Path) -> io::Result<AsyncFd<File>> {
    let device = (File::options().read(true).write(true))
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/fuse")?;
    let options = format!(
        "fd={},rootmode=40700,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    );
    // On a writable mount, each read would make the kernel forget the file's attributes.
    let flags = MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    nix::mount::mount(Some("awc"), path, Some("fuse.awc"), flags, Some(&*options))?;
    // SAFETY: a `File` keeps its descriptor open, and the same, until it is dropped.
    let registered = unsafe { AsyncFd::register_with_interest(device, REQUEST_OR_END) };
    registered.map_err(|error| {
        drop(unmount(path));
        error.into()
    })
}

/// Aborts and detaches whatever is mounted at `path`, in use or not.
pub(crate) fn unmount(path: &Path) -> io::Result<()> {
    let flags = MntFlags::MNT_FORCE | MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW;
    loop {
        match umount2(path, flags) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Gives this thread its own copy of the descriptor table, without `devices`. The thread must never
/// use or drop them afterwards.
pub(crate) fn disown<'a>(devices: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<()> {
    unshare(CloneFlags::CLONE_FILES)?;
    for device in devices {
        // SAFETY: this closes a copy that nothing owns. The owner's is in the other threads' table.
        unsafe { libc::close(device.as_raw_fd()) };
    }
    Ok(())
}
