//! A directory's identity and its volume's free space.
//! A sample counts only if the directory was the same one before and after it.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use nix::sys::stat::{FileStat, fstat, stat};

use crate::{Phase, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

impl From<FileStat> for FileId {
    #[allow(clippy::unnecessary_cast, reason = "the field widths vary by platform")]
    fn from(stat: FileStat) -> Self {
        Self {
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
        }
    }
}

impl FileId {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let identity = stat(path).map(Self::from);
        identity.map_err(|cause| Phase::Identity.error(path, cause.into()))
    }

    pub(crate) fn verify(self, path: &Path) -> Result<()> {
        if Self::of(path)? == self {
            Ok(())
        } else {
            Err(replaced(path))
        }
    }
}

pub(crate) fn replaced(path: &Path) -> crate::Error {
    let cause = io::Error::other("the path now leads to another file; open the database again");
    Phase::Identity.error(path, cause)
}

/// What an unprivileged user could still take on a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Space {
    /// Free bytes.
    pub available_bytes: u64,
    /// Free inodes, if the filesystem counts them.
    pub available_inodes: Option<u64>,
}

#[derive(Debug)]
pub(crate) struct Volume {
    pub(crate) dir: PathBuf,
    id: FileId,
    /// Keeping the directory open spares each sample a path lookup, and its inode from being
    /// reused.
    handle: File,
}

impl Volume {
    pub(crate) fn capture(dir: &Path) -> Result<Self> {
        let capture = || {
            let handle = File::open(dir)?;
            Ok(Self {
                id: fstat(&handle)?.into(),
                dir: dir.to_owned(),
                handle,
            })
        };
        capture().map_err(|cause| Phase::Identity.error(dir, cause))
    }

    pub(crate) fn device(&self) -> u64 {
        self.id.device
    }

    pub(crate) fn verify(&self) -> Result<()> {
        self.id.verify(&self.dir)
    }

    pub(crate) fn probe(&self) -> Result<Space> {
        self.verify()?;
        let space = measure(&self.handle);
        #[cfg(test)]
        let space = crate::tests::intercept_probe(space);
        self.verify()?;
        space.map_err(|cause| Phase::Probe.error(&self.dir, cause))
    }
}

#[allow(
    clippy::useless_conversion,
    reason = "the field widths vary by platform"
)]
fn measure(dir: &File) -> io::Result<Space> {
    let stats = nix::sys::statvfs::fstatvfs(dir)?;
    let bytes = u64::from(stats.blocks_available()).checked_mul(stats.fragment_size().into());
    Ok(Space {
        available_bytes: bytes
            .ok_or_else(|| io::Error::other("the free space overflows 64 bits"))?,
        available_inodes: (stats.files() > 0).then(|| stats.files_available().into()),
    })
}
