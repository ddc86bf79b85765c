//! Keeps an interrupted mount from losing edits that exist only in overlayfs's index.
//!
//! While mounting, the kernel looks up the original of each entry that has one link. If a kill or
//! an aborted connection interrupts that, the kernel deletes the entry. A second link prevents it.

use std::{
    fs,
    io::{self, ErrorKind},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
};

use awc_sys::{overlay, tree};

use super::{Error, WorkspaceDir, directory::unless_missing};
use crate::storage::store::Name;

const NO_SPACE: [ErrorKind; 2] = [ErrorKind::StorageFull, ErrorKind::QuotaExceeded];

/// The links stay if the mount fails, because a killed daemon's child may still be mounting.
pub(super) fn add(dir: &WorkspaceDir, name: &Name) -> Result<(), Error> {
    let lone = unless_missing(lone_entries(dir))?;
    if lone.is_empty() {
        return Ok(());
    }
    // A running overlay would count the spare links among the file's names.
    if overlay::is_in_use(dir.upper()?.as_fd()).map_err(Error::Overlay)? {
        return Err(Error::UsedElsewhere(name.clone()));
    }
    let spares = dir.0.join("work/spare");
    let link = |entry: &PathBuf| {
        fs::create_dir_all(&spares)?;
        fs::hard_link(entry, spares.join(entry.file_name().unwrap_or_default()))
    };
    match lone.iter().try_for_each(link) {
        // The mount must go ahead, because the tenant needs it in order to delete files.
        Err(error) if NO_SPACE.contains(&error.kind()) => {
            tracing::warn!(workspace = %name, "the state volume is full, so the workspace's changed hard links are not protected against a crash during this mount");
            Ok(())
        }
        linked => Ok(linked?),
    }
}

/// Removes the spare links. Call it before anybody can reach the new overlay.
pub(super) fn remove(dir: &WorkspaceDir) -> io::Result<()> {
    tree::remove(dir.work()?, c"spare")
}

fn lone_entries(dir: &WorkspaceDir) -> io::Result<Vec<PathBuf>> {
    let mut lone = Vec::new();
    for entry in fs::read_dir(dir.0.join("work/index"))? {
        let entry = entry?;
        let is_temporary = entry.file_name().as_encoded_bytes().starts_with(b"#");
        // A running overlay may have deleted the entry since the listing.
        let links = unless_missing(entry.metadata().map(|status| status.nlink()))?;
        if !is_temporary && links == 1 {
            lone.push(entry.path());
        }
    }
    Ok(lone)
}
