//! An abstract Unix socket that replaces a socket or lock file which a full volume has no room for.
//! Any user can bind an abstract name, so its holder is trusted only if it is the operator.

use std::{
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            fs::MetadataExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    path::Path,
};

use awc_sys::peer::is_operator;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub struct FallbackSocket(pub UnixListener);

/// Another daemon already holds the fallback socket for the same path.
pub struct Taken;

impl FallbackSocket {
    /// Binds the socket for `path`. Returns `None` if that fails although no daemon holds it.
    pub fn claim(path: &Path) -> Result<Option<Self>, Taken> {
        let address = name(path).and_then(|name| SocketAddr::from_abstract_name(name).ok());
        match address.and_then(|address| UnixListener::bind_addr(&address).ok()) {
            Some(listener) => Ok(Some(Self(listener))),
            None if connect(path).is_some() => Err(Taken),
            None => Ok(None),
        }
    }
}

/// Connects, without blocking, to the operator's socket for `path`. The stream is non-blocking.
pub fn connect(path: &Path) -> Option<UnixStream> {
    let address = SocketAddrUnix::new_abstract_name(name(path)?.as_bytes()).ok()?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&socket, &address).ok()?;
    let stream = UnixStream::from(socket);
    // This uses nix because rustix's type cannot hold the pid 0 of a peer in another namespace.
    let holder = getsockopt(&stream, PeerCredentials).ok()?;
    is_operator(holder.uid()).then_some(stream)
}

/// The abstract name for `path`. It is the same for every spelling of the path, and does not change
/// when missing parent directories are created.
fn name(path: &Path) -> Option<String> {
    let (above, real) =
        (path.ancestors().skip(1)).find_map(|above| Some((above, above.canonicalize().ok()?)))?;
    let device = real.metadata().ok()?.dev();
    let whole = real.join(path.strip_prefix(above).ok()?);
    let hash = blake3::hash(whole.as_os_str().as_bytes());
    Some(format!("awcd/{device}/{hash}"))
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded)
}
