//! An abstract socket that stands in for a path which its volume has no room to create. It needs no
//! inode. Any user can take such a name, so its holder is believed only if it is the operator.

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

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use awc_sys::peer::is_operator;

pub struct FallbackSocket(pub UnixListener);

/// Another daemon stands in for the same path.
pub struct Taken;

impl FallbackSocket {
    /// `None` if the name cannot be had and no daemon has it.
    pub fn claim(path: &Path) -> Result<Option<Self>, Taken> {
        let address = name(path).and_then(|name| SocketAddr::from_abstract_name(name).ok());
        match address.and_then(|address| UnixListener::bind_addr(&address).ok()) {
            Some(listener) => Ok(Some(Self(listener))),
            None if connect(path).is_some() => Err(Taken),
            None => Ok(None),
        }
    }
}

/// It does not block, and neither does the stream.
pub fn connect(path: &Path) -> Option<UnixStream> {
    let address = SocketAddrUnix::new_abstract_name(name(path)?.as_bytes()).ok()?;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&socket, &address).ok()?;
    let stream = UnixStream::from(socket);
    // Not rustix's call: its type cannot hold the pid 0 of a peer in another namespace.
    let holder = getsockopt(&stream, PeerCredentials).ok()?;
    is_operator(holder.uid()).then_some(stream)
}

/// The same for every spelling of the path, and while the directories above it are being made.
fn name(path: &Path) -> Option<String> {
    let (above, real) =
        (path.ancestors().skip(1)).find_map(|above| Some((above, above.canonicalize().ok()?)))?;
    let device = real.metadata().ok()?.dev();
    let whole = real.join(path.strip_prefix(above).ok()?);
    Some(format!(
        "awcd/{device}/{}",
        blake3::hash(whole.as_os_str().as_bytes())
    ))
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded)
}
