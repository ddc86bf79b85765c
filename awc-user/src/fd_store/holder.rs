//! The holder: a process that keeps descriptors open and does nothing with them. It ends when no
//! daemon is connected and none of its FUSE connections is left.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::DirBuilderExt, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{
    is_connection,
    link::{Files, Link},
};
use awc_sys::{cgroup::Hierarchy, fuse, mounts::MountTable, tree::path_of};

const DIRECTORY: &str = "holder";
const SOCKET: &str = "socket";
const CGROUP: &str = "holder";

/// Where one state directory's holder is found, and where it runs.
pub(crate) struct Site {
    pub state_dir: PathBuf,
    pub cgroup_parent: PathBuf,
}

impl Site {
    pub(super) fn connect(&self) -> io::Result<Link> {
        let link = Link::new(socket()?)?;
        self.with_address(|address| net::connect(&link, address))?;
        Ok(link)
    }

    /// The socket is ready before the process is, so nothing waits for that to start.
    pub(super) fn start(&self) -> io::Result<(Link, Child)> {
        self.vacate();
        // Only root can reach a socket in here, or put another in its place.
        (DirBuilder::new().recursive(true).mode(0o700)).create(self.state_dir.join(DIRECTORY))?;
        let listener = socket()?;
        self.with_address(|address| net::bind(&listener, address))?;
        net::listen(&listener, 8)?;
        let link = self.connect()?;
        let child = Command::new("/proc/self/exe")
            .arg0("awc-holder")
            .arg("--hold")
            .arg(&self.state_dir)
            .env_clear()
            .current_dir("/")
            .stdin(listener)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        if let Err(error) = self.shelter(&child) {
            tracing::warn!(%error, "the holder stays in awcd's cgroup, and ends if that is killed");
        }
        Ok((link, child))
    }

    pub(super) fn vacate(&self) {
        let _ = fs::remove_file(self.state_dir.join(DIRECTORY).join(SOCKET));
    }

    fn shelter(&self, holder: &Child) -> io::Result<()> {
        let hierarchy = Hierarchy::open(&MountTable::read()?).map_err(io::Error::other)?;
        let cgroup = hierarchy.directory(&self.cgroup_parent).join(CGROUP);
        fs::create_dir_all(&cgroup)?;
        fs::write(cgroup.join("cgroup.procs"), holder.id().to_string())
    }

    /// By descriptor, because a socket's address has room for only 107 bytes.
    fn with_address(
        &self,
        call: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
    ) -> io::Result<()> {
        let directory = File::open(self.state_dir.join(DIRECTORY))?;
        Ok(call(&SocketAddrUnix::new(
            path_of(&directory).join(SOCKET),
        )?)?)
    }
}

fn socket() -> io::Result<OwnedFd> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Ok(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// The whole of the holder. Its standard input is the listening socket.
pub(crate) fn hold() -> io::Result<()> {
    // Out of reach of what is aimed at the daemon's name, terminal or process group.
    nix::sys::prctl::set_name(c"awc-holder")?;
    nix::unistd::setsid()?;
    let (listener, mut files) = (io::stdin(), Files::new());
    loop {
        // One daemon is heard to its end before the next is told what there is.
        let daemon = Link::new(net::accept(&listener)?)?;
        // If this one has died already, what it sent can still be read.
        drop(daemon.greet(&files));
        loop {
            wait(&daemon, &[]);
            match daemon.receive() {
                Ok(Some(message)) => message.apply(&mut files),
                Ok(None) => {}
                Err(_) => break,
            }
        }
        // Connections are watched only between daemons: each request wakes whoever polls one.
        loop {
            let is_open = |file: &&Arc<File>| is_connection(file) && !fuse::has_ended(file);
            let connections = Vec::from_iter(files.values().filter(is_open));
            if connections.is_empty() {
                return Ok(());
            }
            if wait(&listener, &connections) {
                break;
            }
        }
    }
}

/// Waits until `input` can be read, and says so, or until one of `connections` has ended.
fn wait(input: &impl AsFd, connections: &[&Arc<File>]) -> bool {
    let mut all = vec![PollFd::new(input.as_fd(), PollFlags::POLLIN)];
    all.extend((connections.iter()).map(|device| PollFd::new(device.as_fd(), PollFlags::empty())));
    while poll(&mut all, PollTimeout::NONE).is_err() {}
    all[0].any() == Some(true)
}
