//! Scans what a tenant's uppers hold, as `du` would, and adds the files that it has deleted and
//! still has open. The tenant may be changing them meanwhile. It blocks while the disk hangs.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, ErrorKind},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, FileType, OFlags, Statx, StatxFlags, statx},
    io::Errno,
};

use super::Both;
use awc_sys::{cgroup::descend, inode::Inode, mounts::MountTable, tree};

/// Ends the name that `/proc` gives such a file.
const DELETED: &[u8] = b" (deleted)";
/// Starts the source of a workspace's mount.
const WORKSPACE: &str = "awc:";

/// `homes` has a directory for each of the tenant's workspaces, and `cgroups` has its processes.
pub(super) fn measure(homes: &Path, cgroups: &[PathBuf]) -> io::Result<Both<u64>> {
    let mut tally = Tally::default();
    let Some(homes) = unless_gone(File::open(homes))? else {
        return Ok(tally.found);
    };
    for name in tree::names(&homes)? {
        let Some(home) = unless_gone(tree::open(&homes, name?))? else {
            continue;
        };
        for layer in [c"upper", c"work"] {
            if let Some(top) = unless_gone(Inode::at(&home, layer))? {
                tally.walk(top, &homes)?;
            }
        }
    }
    let cgroups = cgroups.iter().flat_map(|top| descend(top));
    let mut processes = HashSet::new();
    for list in cgroups.flat_map(|cgroup| fs::read_to_string(cgroup.join("cgroup.threads"))) {
        for task in list.lines().map(|task| Path::new("/proc").join(task)) {
            if process_of(&task).is_some_and(|process| processes.insert(process)) {
                tally.deleted_files_of(&task);
            }
        }
    }
    Ok(tally.found)
}

#[derive(Default)]
struct Tally {
    found: Both<u64>,
    /// The inodes that could be met twice.
    counted: HashSet<u64>,
}

impl Tally {
    /// Returns whether it was new.
    fn count(&mut self, file: &Statx) -> bool {
        let is_only_name = file.stx_nlink == 1 && !is_directory(file);
        let is_new = is_only_name || self.counted.insert(file.stx_ino);
        if is_new {
            self.found.bytes += file.stx_blocks * 512;
            self.found.inodes += 1;
        }
        is_new
    }

    /// Directories wait their turn as handles, so no depth runs out of descriptors.
    fn walk(&mut self, top: Inode, volume: &File) -> io::Result<()> {
        let mut waiting = vec![top];
        while let Some(next) = waiting.pop() {
            let opened = unless_gone(next.open(volume, OFlags::DIRECTORY))?;
            let Some(directory) = opened.flatten() else {
                continue;
            };
            if !self.count(&look(&directory, c"", AtFlags::EMPTY_PATH)?) {
                continue;
            }
            for name in unless_gone(tree::names(&directory))?.into_iter().flatten() {
                let Some(name) = unless_gone(name)? else {
                    break;
                };
                match unless_gone(look(&directory, &name, AtFlags::SYMLINK_NOFOLLOW))? {
                    Some(file) if is_directory(&file) => {
                        waiting.extend(unless_gone(Inode::at(&directory, &name))?);
                    }
                    Some(file) => drop(self.count(&file)),
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn deleted_files_of(&mut self, task: &Path) {
        let lists = ["fd", "map_files"].map(|list| fs::read_dir(task.join(list)));
        let mut mounts = None;
        for link in lists
            .into_iter()
            .flatten()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
        {
            // The daemon cannot read a name that is too long, and the tenant chooses the length.
            if fs::read_link(&link)
                .is_ok_and(|name| !name.as_os_str().as_encoded_bytes().ends_with(DELETED))
            {
                continue;
            }
            let Ok(file) = look(CWD, &link, AtFlags::empty()) else {
                continue;
            };
            let mounts = mounts.get_or_insert_with(|| {
                MountTable::parse(&fs::read(task.join("mountinfo")).unwrap_or_default())
            });
            let is_in_workspace = mounts.0.iter().any(|mount| {
                mount.id == file.stx_mnt_id
                    && mount.filesystem == "overlay"
                    && mount.source.to_string_lossy().starts_with(WORKSPACE)
            });
            if is_in_workspace && file.stx_nlink == 0 {
                self.count(&file);
            }
        }
    }
}

/// It asks no server, so a file that a tenant has open on FUSE or NFS cannot hold the scan up.
fn look(directory: impl AsFd, name: impl rustix::path::Arg, flags: AtFlags) -> io::Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
    Ok(statx(
        directory,
        name,
        flags | AtFlags::STATX_DONT_SYNC,
        wanted,
    )?)
}

fn is_directory(file: &Statx) -> bool {
    FileType::from_raw_mode(file.stx_mode.into()).is_dir()
}

/// Threads share their files, and a threaded cgroup lists only threads.
fn process_of(task: &Path) -> Option<String> {
    let status = fs::read(task.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    Some(
        status
            .lines()
            .find_map(|line| line.strip_prefix("Tgid:"))?
            .into(),
    )
}

/// What was there may have been deleted or replaced since it was listed.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
                || Errno::from_io_error(&error) == Some(Errno::LOOP) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}
