//! Directories reached by descriptor. Nothing here follows a symlink or crosses a mount.

use std::{
    ffi::{CStr, CString},
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::PathBuf,
};

use rustix::{
    fs::{self, AtFlags, Dir, Mode, OFlags, ResolveFlags, XattrFlags},
    io::Errno,
    path::Arg,
};

/// The most that the kernel allows for an xattr's value, and for a list of names.
const XATTR_BYTES: usize = 64 << 10;

/// A path to an open file, for the calls that take no descriptor.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd()).into()
}

pub fn open(parent: impl AsFd, name: impl Arg) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    Ok(fs::openat2(parent, name, flags, Mode::empty(), resolve)?)
}

/// The names in a directory, without `.` and `..`.
pub fn names(directory: impl AsFd) -> io::Result<impl Iterator<Item = io::Result<CString>>> {
    let entries = Dir::new(open(directory, c".")?)?;
    let names = entries.map(|entry| Ok(entry?.file_name().to_owned()));
    Ok(names.filter(|name| !matches!(name.as_deref().map(CStr::to_bytes), Ok(b"." | b".."))))
}

/// A file's xattrs, sorted by name.
pub fn xattrs(file: impl AsFd) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (mut names, mut value) = (vec![0; XATTR_BYTES], vec![0; XATTR_BYTES]);
    let length = fs::flistxattr(&file, &mut names[..])?;
    let names = names[..length].split(|&byte| byte == 0);
    let mut all = Vec::new();
    for name in names.filter(|name| !name.is_empty()) {
        let length = fs::fgetxattr(&file, name, &mut value[..])?;
        all.push((name.to_vec(), value[..length].to_vec()));
    }
    all.sort_unstable();
    Ok(all)
}

/// Sets an ACL that lets only the owner and `users` enter and list a directory. `users` cannot
/// change the directory, as they could if they owned it.
pub fn allow_only_users(directory: impl AsFd, users: &[u32]) -> io::Result<()> {
    const VERSION: u32 = 2;
    const OWNER: u16 = 0x01;
    const USER: u16 = 0x02;
    const GROUP: u16 = 0x04;
    const MASK: u16 = 0x10;
    const OTHER: u16 = 0x20;

    let mut entries = vec![(OWNER, u32::MAX, 7u16), (MASK, u32::MAX, 5)];
    entries.extend([GROUP, OTHER].map(|tag| (tag, u32::MAX, 0)));
    entries.extend(users.iter().map(|&uid| (USER, uid, 5)));
    entries.sort_unstable();
    entries.dedup();
    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, id, permissions) in entries {
        acl.extend([tag, permissions].map(u16::to_le_bytes).as_flattened());
        acl.extend(id.to_le_bytes());
    }
    let name = c"system.posix_acl_access";
    Ok(fs::fsetxattr(directory, name, &acl, XattrFlags::empty())?)
}

/// Deletes the directory `name`, if there is one, with all that is in it. It needs no free
/// space, and three descriptors at any depth.
pub fn remove(parent: impl AsFd, name: impl Arg) -> io::Result<()> {
    let name = &*name.into_c_str()?;
    let mut current = match open(&parent, name) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    let mut levels = vec![Level::clear(&current)?];
    while let Some(level) = levels.last() {
        if let Some(child) = level.directories.last() {
            current = open(&current, child.as_c_str())?;
            levels.push(Level::clear(&current)?);
            continue;
        }
        levels.pop();
        if let Some(above) = levels.last_mut() {
            current = open(&current, c"..")?;
            if fs::fstat(&current)?.st_ino != above.inode {
                return Err(io::Error::other("a directory was moved during deletion"));
            }
            let emptied = above.directories.pop().expect("it led to the level below");
            fs::unlinkat(&current, emptied, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(fs::unlinkat(parent, name, AtFlags::REMOVEDIR)?)
}

/// A directory on the way down, in which only directories are left.
struct Level {
    inode: u64,
    directories: Vec<CString>,
}

impl Level {
    fn clear(directory: &OwnedFd) -> io::Result<Self> {
        let mut directories = Vec::new();
        for name in names(directory)? {
            let name = name?;
            match fs::unlinkat(directory, &name, AtFlags::empty()) {
                Err(Errno::ISDIR) => directories.push(name),
                unlinked => unlinked?,
            }
        }
        Ok(Self {
            inode: fs::fstat(directory)?.st_ino,
            directories,
        })
    }
}
