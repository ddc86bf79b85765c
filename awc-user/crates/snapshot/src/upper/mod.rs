//! An overlay's upper and index, read as changes to the snapshot beneath them.
//!
//! The upper is a tenant's, and may be changing. Names are resolved one at a time beneath a
//! descriptor, and all else goes by file handle, so nothing is followed, nothing but files and
//! directories is opened, and depth costs no descriptors. Everything here blocks.

mod capture;
mod changes;
mod export;
mod file;
mod item;
mod ledger;
mod merge;
mod plan;
mod reader;
mod rules;
mod stamp;
mod sync;
mod view;
mod walk;

use std::{fs::File, io, os::fd::OwnedFd};

use rustix::fs::OFlags;

pub use self::{
    capture::{Capture, Check, Reuse},
    changes::{apply_changes, export_changes},
    export::export_upper,
    ledger::{Effort, Ledger},
};
pub(super) use self::{
    changes::HEADER as CHANGES_HEADER,
    view::{Source, View},
};
use super::Error;
use awc_sys::inode::{self, Inode};

/// How the lower showed the snapshot.
#[derive(Clone, Copy)]
pub struct Shown {
    /// The owner of every file.
    pub uid: u32,
    pub gid: u32,
    /// What was added to each node's id.
    pub id_offset: u64,
}

pub struct Upper {
    root: OwnedFd,
    /// The first overlay makes it.
    index: Option<OwnedFd>,
    shown: Shown,
    stamps_every_write: bool,
}

impl Upper {
    pub fn new(root: OwnedFd, index: Option<OwnedFd>, shown: Shown) -> io::Result<Self> {
        Ok(Self {
            stamps_every_write: inode::stamps_every_write(&root)?,
            root,
            index,
            shown,
        })
    }

    /// Only for what is known to be a file or a directory. `None` if it has gone.
    fn open(&self, inode: &Inode) -> io::Result<Option<File>> {
        inode.open(&self.root, OFlags::RDONLY | OFlags::NOATIME)
    }
}

fn unreadable(cause: impl Into<io::Error>) -> Error {
    Error::Upper(cause.into())
}
