//! Where the parts of one filesystem are mounted. An *inner path* is a path from the root of the
//! filesystem, which is the same through each of its mounts.

use std::path::{Path, PathBuf};

use awc_sys::mounts::{Mount, MountTable};

/// A directory from which a walk descends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Top {
    pub mount: Mount,
    pub inner_path: PathBuf,
}

/// The inner path of `path`, which is on `mount`.
pub(super) fn inner_path(mount: &Mount, path: &Path) -> PathBuf {
    let beneath = path.strip_prefix(&mount.point).unwrap_or(path);
    mount
        .root
        .components()
        .chain(beneath.components())
        .collect()
}

/// The fewest mounts that reach all that is mounted of the filesystem of `volume`. There are several
/// where btrfs subvolumes are mounted side by side.
pub(super) fn tops(table: &MountTable, volume: &Mount) -> Vec<Top> {
    let mut mounts = Vec::from_iter(table.0.iter().filter(|one| one.device == volume.device));
    mounts.sort_by_key(|mount| (mount.root.as_os_str().len(), mount.id != volume.id));
    let mut tops = Vec::<Top>::new();
    for mount in mounts {
        let is_reached = (tops.iter()).any(|top| mount.root.starts_with(&top.inner_path));
        if !is_reached && table.is_visible(mount) {
            tops.push(Top {
                mount: mount.clone(),
                inner_path: mount.root.clone(),
            });
        }
    }
    tops
}

/// Whether the filesystem is local. A walk of any other would load a server, or wait for one.
pub(super) fn can_be_walked(mount: &Mount) -> bool {
    match mount.filesystem.as_str() {
        "btrfs" | "bcachefs" | "tmpfs" | "zfs" => true,
        other => !mount.device.is_anonymous() && !other.starts_with("fuse"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sibling_subvolumes_are_tops_and_a_bind_mount_within_one_is_not() {
        let table = MountTable::parse(
            b"20 1 0:40 /@ / rw - btrfs /dev/sda rw\n\
              21 20 0:40 /@home /home rw - btrfs /dev/sda rw\n\
              22 20 0:40 /@home/ann /srv/ann rw - btrfs /dev/sda rw\n\
              23 20 8:16 / /data rw - ext4 /dev/sdb rw\n",
        );
        let tops = tops(&table, &table.0[0]);
        assert_eq!(
            Vec::from_iter(tops.iter().map(|top| top.mount.id)),
            [20, 21]
        );
        let inner = inner_path(&table.0[2], Path::new("/srv/ann/mail"));
        assert_eq!(inner, Path::new("/@home/ann/mail"));
    }
}
