//! Second names for the changed hard links that are in overlayfs's index alone.
//!
//! While mounting, the kernel looks up the original of each entry that has one link. If a kill or
//! an aborted connection cuts that short, it deletes the entry. One with two links it leaves alone.

use std::{
    fs,
    io::{self, ErrorKind},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::PathBuf,
};

use super::{
    Error,
    home::{Home, unless_missing},
};
use crate::storage::store::Name;
use awc_sys::{overlay, tree};

/// They stay if the mount fails, since a killed daemon's child may still be at work on its own.
pub(super) fn add(home: &Home, name: &Name) -> Result<(), Error> {
    let lone = unless_missing(lone_entries(home))?;
    if lone.is_empty() {
        return Ok(());
    }
    // A running overlay would count them among the file's names.
    if overlay::is_in_use(home.upper()?.as_fd()).map_err(Error::Overlay)? {
        return Err(Error::Lingering(name.clone()));
    }
    let spares = home.0.join("work/spare");
    let link = |entry: &PathBuf| {
        fs::create_dir_all(&spares)?;
        fs::hard_link(entry, spares.join(entry.file_name().unwrap_or_default()))
    };
    match lone.iter().try_for_each(link) {
        // The tenant needs the mount to make room.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded
            ) =>
        {
            tracing::warn!(workspace = %name, "there is no room to protect its changed hard links");
            Ok(())
        }
        linked => Ok(linked?),
    }
}

/// Before anybody can reach the new overlay.
pub(super) fn remove(home: &Home) -> io::Result<()> {
    tree::remove(home.work()?, c"spare")
}

fn lone_entries(home: &Home) -> io::Result<Vec<PathBuf>> {
    let mut lone = Vec::new();
    for entry in fs::read_dir(home.0.join("work/index"))? {
        let entry = entry?;
        let is_temporary = entry.file_name().as_encoded_bytes().starts_with(b"#");
        // A running overlay may have deleted it since.
        let links = unless_missing(entry.metadata().map(|status| status.nlink()))?;
        if !is_temporary && links == 1 {
            lone.push(entry.path());
        }
    }
    Ok(lone)
}
