//! A directory's identity and its volume's free space.
//! A sample counts only if the directory was the same one before and after it.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::{Phase, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
}

impl From<&Metadata> for FileId {
    fn from(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
        }
    }
}

impl FileId {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(|cause| Phase::Identity.error(path, cause))?;
        Ok(Self::from(&metadata))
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
    let cause = io::Error::other("it was replaced after it was opened; open the database again");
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
}

impl Volume {
    pub(crate) fn capture(dir: &Path) -> Result<Self> {
        Ok(Self {
            id: FileId::of(dir)?,
            dir: dir.to_owned(),
        })
    }

    pub(crate) fn device(&self) -> u64 {
        self.id.device
    }

    pub(crate) fn verify(&self) -> Result<()> {
        self.id.verify(&self.dir)
    }

    pub(crate) fn probe(&self) -> Result<Space> {
        self.verify()?;
        let space = measure(&self.dir);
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
fn measure(dir: &Path) -> io::Result<Space> {
    let stats = nix::sys::statvfs::statvfs(dir)?;
    let bytes = u64::from(stats.blocks_available()).checked_mul(stats.fragment_size().into());
    Ok(Space {
        available_bytes: bytes
            .ok_or_else(|| io::Error::other("the free space overflows 64 bits"))?,
        available_inodes: (stats.files() > 0).then(|| stats.files_available().into()),
    })
}
