//! The deleted files that another process still holds, from its directory in `/proc`. The process
//! can end at any moment, so whatever cannot be read is left out.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};

/// `/proc` puts this at the end of a deleted file's name.
const DELETED: &[u8] = b" (deleted)";

/// A way in which a process holds a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Descriptor,
    /// Listing these waits for the process's memory lock, which a hung disk can keep taken.
    Mapping,
}

impl Hold {
    pub const ALL: [Self; 2] = [Self::Descriptor, Self::Mapping];

    /// The links to the files that `task`, such as `/proc/7`, holds in this way and that may be
    /// deleted.
    pub fn links(self, task: &Path) -> Box<dyn Iterator<Item = PathBuf>> {
        if self == Self::Descriptor {
            let entries = fs::read_dir(task.join("fd")).into_iter().flatten();
            return Box::new(entries.map_while(Result::ok).map(|entry| entry.path()));
        }
        // One read of `maps` is much cheaper than a `readlink` of each entry of `map_files`.
        let maps = File::open(task.join("maps")).into_iter();
        let lines = maps.flat_map(|maps| BufReader::new(maps).split(b'\n').map_while(Result::ok));
        let links = task.join("map_files");
        let lines = lines.filter(|line| line.ends_with(DELETED));
        Box::new(lines.filter_map(move |line| Some(links.join(address_range(&line)?))))
    }
}

/// `maps` pads addresses with zeros, and `map_files` refuses those.
fn address_range(line: &[u8]) -> Option<String> {
    let range = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?;
    let (start, end) = range.split_once('-')?;
    let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).ok());
    Some(format!("{:x}-{:x}", start?, end?))
}

/// A file that has no name left.
pub struct DeletedFile {
    /// `None` if the path is too long for the kernel to show.
    pub last_path: Option<PathBuf>,
    pub stat: Statx,
}

impl DeletedFile {
    /// Uses cached attributes, so that a file that is open on FUSE or NFS cannot block the call.
    pub fn behind(link: &Path) -> Option<Self> {
        // A path that is too long to read must not hide a file, since a tenant chooses it.
        let last_path = match fs::read_link(link) {
            Ok(path) => {
                Some(OsStr::from_bytes(path.as_os_str().as_bytes().strip_suffix(DELETED)?).into())
            }
            Err(_) => None,
        };
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
        let stat = statx(CWD, link, AtFlags::STATX_DONT_SYNC, wanted).ok()?;
        (stat.stx_nlink == 0).then_some(Self { last_path, stat })
    }
}
