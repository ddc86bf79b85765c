//! The Unix socket's place in the filesystem.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt, chown},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use awc_protocol::fallback_socket::is_out_of_space;
use nix::unistd::{Group, geteuid};

const DEFAULT_GROUP: &str = "awc";
const RETRY: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub(crate) enum SocketError {
    #[error("another daemon is already listening on {0:?}; stop it, or set another socket")]
    InUse(PathBuf),
    #[error("{0:?} exists and is not a socket; move it, or set another socket")]
    NotASocket(PathBuf),
    #[error("socket_group: there is no group {0:?}; create it with groupadd")]
    NoGroup(String),
    #[error(
        "cannot listen on {0:?}: {1}; run awcd as root, or set socket to a path that it may write"
    )]
    Io(PathBuf, io::Error),
}

/// Removes the socket when dropped.
pub(crate) struct Socket {
    pub(super) listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    /// Blocks until its volume has room for it.
    pub(crate) fn bind(path: &Path, group: Option<&str>) -> Result<Self, SocketError> {
        loop {
            match Self::try_bind(path, group) {
                Err(SocketError::Io(_, error)) if is_out_of_space(&error) => thread::sleep(RETRY),
                outcome => return outcome,
            }
        }
    }

    fn try_bind(path: &Path, group: Option<&str>) -> Result<Self, SocketError> {
        let io = |error| SocketError::Io(path.into(), error);
        let gid = |name| Some(Group::from_name(name).ok()??.gid.as_raw());
        let gid = match group {
            Some(name) => Some(gid(name).ok_or_else(|| SocketError::NoGroup(name.into()))?),
            None => gid(DEFAULT_GROUP).filter(|_| geteuid().is_root()),
        };
        if let Some(directory) = path.parent() {
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(0o755);
            builder.create(directory).map_err(io)?;
        }
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(SocketError::NotASocket(path.into()));
            }
            match UnixStream::connect(path) {
                Ok(_) => return Err(SocketError::InUse(path.into())),
                // The socket was left by a daemon that was killed.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    fs::remove_file(path).map_err(io)?
                }
                Err(error) => return Err(io(error)),
            }
        }
        let socket = Self {
            listener: UnixListener::bind(path).map_err(io)?,
            path: path.into(),
        };
        chown(path, None, gid).map_err(io)?;
        // Anyone may connect, because a configured tenant need not be in the group. Who is
        // served is decided from the peer's credentials.
        fs::set_permissions(path, Permissions::from_mode(0o666)).map_err(io)?;
        Ok(socket)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }
}

/// The group whose members are tenants. It is read each time, so `chgrp` takes effect at once.
pub(super) fn group_of(socket: &Path) -> io::Result<u32> {
    Ok(fs::metadata(socket)?.gid())
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The next daemon replaces a socket that could not be removed.
        let _ = fs::remove_file(&self.path);
    }
}
