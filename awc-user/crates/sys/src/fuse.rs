//! Mounts and unmounts FUSE connections. Nothing here sends the server a request.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::OpenOptionsExt,
    },
    path::Path,
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, umount2},
    poll::{PollFd, PollFlags, PollTimeout, poll},
};
use rustix::fs::{AtFlags, CWD, OFlags, StatxFlags, fcntl_setfl, statx};

/// Mounts read-only, with the kernel checking permissions. Returns the device.
pub fn mount(path: &Path) -> io::Result<File> {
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
    Ok(device)
}

/// Lets the kernel read further ahead in the files of the new connection at `path`. The reply to
/// INIT must allow as much.
pub fn set_read_ahead(path: &Path, bytes: u32) -> io::Result<()> {
    let device = device_number(path)?;
    let (major, minor) = (libc::major(device), libc::minor(device));
    let setting = format!("/sys/class/bdi/{major}:{minor}/read_ahead_kb");
    std::fs::write(setting, (bytes >> 10).to_string())
}

/// Needed after a restart: a service manager may have made the device blocking while it held it.
pub fn set_nonblocking(device: &File) -> io::Result<()> {
    Ok(fcntl_setfl(device, OFlags::NONBLOCK)?)
}

/// Whether the connection has been aborted, or its last mount has gone.
pub fn has_ended(device: &File) -> bool {
    let end = PollFd::new(device.as_fd(), PollFlags::empty());
    poll(&mut [end], PollTimeout::ZERO) == Ok(1)
}

/// The device number of the filesystem at `path`, which is unique while it is mounted anywhere.
pub fn device_number(path: &Path) -> io::Result<u64> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::SYMLINK_NOFOLLOW;
    let status = statx(CWD, path, flags, StatxFlags::empty())?;
    Ok(libc::makedev(status.stx_dev_major, status.stx_dev_minor))
}

/// Aborts and detaches whatever is mounted at `path`, in use or not.
pub fn unmount(path: &Path) -> io::Result<()> {
    let flags = MntFlags::MNT_FORCE | MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW;
    loop {
        match umount2(path, flags) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
}
