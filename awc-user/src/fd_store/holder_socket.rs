//! The protocol between a daemon and a holder. Their versions may differ, so it is a stored format.
//!
//! A packet is `+NAME` with one descriptor, or `-NAME`. A holder sends each daemon that connects
//! all of its descriptors and then `.`, and nothing after that.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    io::retry_on_intr,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, Shutdown,
        sockopt::{Timeout, set_socket_timeout},
    },
};

/// The longest name that systemd accepts, plus the sign.
const PACKET_BYTES: usize = 256;
/// The other end answers at once, unless somebody has stopped it.
const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Files = BTreeMap<String, Arc<File>>;

pub(super) enum Message {
    Keep(String, Arc<File>),
    Release(String),
}

impl Message {
    pub(super) fn apply(self, files: &mut Files) {
        match self {
            Self::Keep(name, file) => files.insert(name, file),
            Self::Release(name) => files.remove(&name),
        };
    }
}

pub(super) struct HolderSocket(OwnedFd);

impl HolderSocket {
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        for direction in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(&socket, direction, Some(TIMEOUT))?;
        }
        Ok(Self(socket))
    }

    pub(super) fn send(&self, message: &Message) -> io::Result<()> {
        match message {
            Message::Keep(name, file) => self.send_packet(&format!("+{name}"), &[file.as_fd()]),
            Message::Release(name) => self.send_packet(&format!("-{name}"), &[]),
        }
    }

    pub(super) fn send_all(&self, files: &Files) -> io::Result<()> {
        (files.clone().into_iter())
            .try_for_each(|(name, file)| self.send(&Message::Keep(name, file)))
    }

    pub(super) fn send_inventory(&self, files: &Files) -> io::Result<()> {
        self.send_all(files)?;
        self.send_packet(".", &[])
    }

    fn send_packet(&self, text: &str, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let text = [IoSlice::new(text.as_bytes())];
        retry_on_intr(|| net::sendmsg(&self.0, &text, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// Returns `None` for a packet that is no [`Message`]. Fails with `UnexpectedEof` once the
    /// other end has closed and all its packets have been read.
    pub(super) fn receive(&self) -> io::Result<Option<Message>> {
        let mut text = [0; PACKET_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let length = loop {
            let parts = &mut [IoSliceMut::new(&mut text)];
            match net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
                // If the peer died with packets unread, ECONNRESET comes before those it sent.
                Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
                received => break received?.bytes,
            }
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        let packet = &text[..length];
        let (sign, name) = packet.split_first().ok_or(ErrorKind::UnexpectedEof)?;
        let name = String::from_utf8_lossy(name).into_owned();
        Ok(match (sign, file) {
            (b'+', Some(file)) => Some(Message::Keep(name, File::from(file).into())),
            (b'-', None) => Some(Message::Release(name)),
            _ => None,
        })
    }

    /// The other end can still read what has been sent. This fails only if no peer is connected.
    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }

    /// Returns once either end has hung up.
    pub(super) fn wait_for_end(&self) {
        let end = || PollFd::new(self.0.as_fd(), PollFlags::empty());
        while poll(&mut [end()], PollTimeout::NONE).is_err() {}
    }
}

impl AsFd for HolderSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
