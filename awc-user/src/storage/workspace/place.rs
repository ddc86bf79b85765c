//! Mounting on a tenant's own directory. Every check is made on the descriptor that is then
//! mounted on, so changing what a path means gains nothing.

use std::{fs, io, os::fd::OwnedFd, path::Path};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use super::{
    Error,
    record::{SOURCE_PREFIX, Spot},
};
use awc_sys::{
    mounts::MountTable,
    overlay::Overlay,
    peer::Peer,
    task::Task,
    tree,
    unmount::{locate, mount_id},
};

/// Local filesystems, on which ownership is the kernel's word and owning gives no other power.
const FILESYSTEMS: [&str; 9] = [
    "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs",
];
const STICKY_OR_PUBLIC: u16 = 0o1002;

/// A directory that the process which made the connection holds open.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub descriptor: i32,
    /// What the caller means that descriptor to be.
    pub inode: u64,
}

pub(super) struct Place {
    directory: OwnedFd,
    pub spot: Spot,
}

impl Place {
    /// It must belong to the caller, or to the user that the operator is mounting for.
    pub(super) fn offered(
        offer: Offer,
        peer: &Peer,
        owner: u32,
        state_dir: &Path,
    ) -> Result<Self, Error> {
        let task = Task::of(peer).map_err(Error::Caller)?;
        let directory = task.directory(offer.descriptor).map_err(unusable)?;
        let owners = [peer.uid, if peer.uid == 0 { owner } else { peer.uid }];
        let place = Self::check(directory, &owners, state_dir)?;
        place.is(offer.inode)
    }

    /// The directory of an earlier offer, if it is still there and would still be accepted.
    pub(super) fn recalled(spot: &Spot, state_dir: &Path) -> Result<Self, Error> {
        let directory = locate(CWD, &spot.path).map_err(unusable)?;
        Self::check(directory, &[spot.uid], state_dir)?.is(spot.inode)
    }

    fn is(self, inode: u64) -> Result<Self, Error> {
        (self.spot.inode == inode)
            .then_some(self)
            .ok_or(Error::Place("it is not the directory that was meant"))
    }

    fn check(directory: OwnedFd, owners: &[u32], state_dir: &Path) -> Result<Self, Error> {
        let require = |holds: bool, problem| holds.then_some(()).ok_or(Error::Place(problem));
        let (id, table) = (mount_id(&directory).map_err(unusable)?, MountTable::read()?);
        let mount = (table.0.iter().find(|mount| mount.id == id)).ok_or(Error::Place(
            "it is in another mount namespace than awcd; mount from the host, then bind it in",
        ))?;
        require(
            FILESYSTEMS.contains(&mount.filesystem.as_str()),
            "it is not on a local disk or tmpfs; choose one that is",
        )?;
        require(
            !mount.source.to_string_lossy().starts_with(SOURCE_PREFIX),
            "it is a workspace, or inside one; choose another",
        )?;

        let status = statx(&directory, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS);
        let status = status.map_err(unusable)?;
        if !owners.contains(&status.stx_uid) {
            return Err(Error::NotOwned);
        }
        require(
            status.stx_mode & STICKY_OR_PUBLIC == 0,
            "it is sticky or writable by everyone; use `chmod o-w,-t`, or choose another",
        )?;
        let path = fs::read_link(tree::path_of(&directory)).map_err(unusable)?;
        let is_covered = (table.0.iter()).any(|mount| mount.parent == id && mount.point == path);
        require(
            !is_covered && !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            TAKEN,
        )?;
        require(
            tree::names(&directory).map_err(unusable)?.next().is_none(),
            "it is not empty; make an empty directory to mount on",
        )?;
        require(
            !path.starts_with(state_dir),
            "it is inside the daemon's state_dir; choose another",
        )?;
        require(path.to_str().is_some(), "its path is not UTF-8; rename it")?;
        let spot = Spot {
            path,
            inode: status.stx_ino,
            uid: status.stx_uid,
        };
        Ok(Self { directory, spot })
    }

    /// Of two mounts that race for one directory, the later lands on the earlier and withdraws.
    pub(super) fn attach(&self, overlay: &Overlay, source: &str) -> Result<(), Error> {
        let beneath = mount_id(&self.directory)?;
        overlay.attach(&self.directory).map_err(unusable)?;
        let landed = MountTable::read()
            .map(|table| table.overlays(source).any(|mount| mount.parent == beneath));
        if !matches!(landed, Ok(true)) {
            overlay.withdraw()?;
        }
        landed?.then_some(()).ok_or(Error::Place(TAKEN))
    }
}

const TAKEN: &str = "something is mounted there already; unmount it, or choose another";

fn unusable(cause: impl Into<io::Error>) -> Error {
    Error::Unusable(cause.into())
}
