//! Why a workspace could not be mounted, entered, unmounted or removed.

use std::io;

use crate::{
    library::Shortage,
    lower,
    quota::Refusal,
    snapshot,
    store::{Name, StoreError},
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Reserve(#[from] Shortage),
    #[error(transparent)]
    Snapshot(#[from] snapshot::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Lower(#[from] lower::Error),
    #[error("there is no workspace {0}; `awc ls` lists them")]
    Missing(Name),
    #[error(
        "a workspace named {0} exists; choose another name, or resume it with `awc mount --name {0}`"
    )]
    Exists(Name),
    #[error("{0} is not mounted; mount it with `awc mount --name {0}`")]
    NotMounted(Name),
    #[error("{0} is mounted already, in another way or place; first `awc unmount {0}`")]
    MountedOtherwise(Name),
    #[error("{name} is in use ({users}); end that, then try again")]
    Busy { name: Name, users: String },
    #[error(
        "{0} is no longer mounted here, but is still in use: in a container or other mount namespace, or after a lazy unmount; end that, then try again"
    )]
    Lingering(Name),
    #[error("another operation on {0} has not finished; try again later")]
    Occupied(Name),
    #[error(
        "{0} has changes that are in no snapshot; to save them, mount it and run `awc import PATH --name SNAPSHOT` on its path; to delete them, add --discard"
    )]
    Unsaved(Name),
    #[error("the record of {name} cannot be used: {problem}")]
    Damaged { name: Name, problem: String },
    #[error("{0} is partly deleted; finish with `awc rm {0}`")]
    Condemned(Name),
    #[error("cannot mount on that directory: {0}")]
    Place(&'static str),
    #[error("cannot mount on that directory: {0}")]
    Unusable(io::Error),
    #[error("cannot mount on that directory: it is not yours; choose one that you own")]
    NotOwned,
    #[error(
        "cannot inspect the calling process: {0}; awcd must be root, and see the caller in its pid namespace"
    )]
    Caller(io::Error),
    #[error("cannot put the command in a cgroup: {0}")]
    Cgroup(io::Error),
    #[error(
        "cannot mount an overlay: {0}; state_dir must be on ext4, XFS, btrfs or tmpfs with some space free, and `dmesg` may say more"
    )]
    Overlay(io::Error),
    #[error("workspaces are not available: {0}")]
    Unavailable(String),
    #[error("cannot use the state directory: {0}")]
    System(#[from] io::Error),
}
