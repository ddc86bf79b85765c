//! Answers for each large `fallocate` of the command, by asking the daemon whether there is room.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, time::Duration};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, statfs};
use parking_lot::Mutex;

use super::warn;
use crate::api::containment::Room;
use crate::cli::client::{CONTAINMENT, Client};
use crate::sys::seccomp::{Allocation, Listener};

/// A thread has let go of its filter only a moment after it has been joined.
const LETTING_GO: Duration = Duration::from_millis(20);

pub(super) struct Gate {
    pub listener: Listener,
    /// Held from taking a call until it is answered.
    turn: Mutex<()>,
}

impl Gate {
    pub(super) fn new(listener: Listener) -> Self {
        Self {
            listener,
            turn: Mutex::new(()),
        }
    }

    /// Returns once no process has the filter.
    pub(super) fn keep(&self, client: &Client) {
        let mut has_warned = false;
        while !self.wait(PollFlags::POLLIN, PollTimeout::NONE) {
            let _turn = self.turn.lock();
            let Ok(call) = self.listener.receive() else {
                continue;
            };
            let verdict = match ask(client, &call) {
                Some(Room { granted: true, .. }) => Ok(()),
                Some(Room {
                    over_limit,
                    message,
                    ..
                }) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        warn(&message.unwrap_or_default());
                    }
                    Err(if over_limit {
                        libc::EDQUOT
                    } else {
                        libc::ENOSPC
                    })
                }
                // Programs then write the blocks, and a freeze can stop that.
                None => Err(libc::EOPNOTSUPP),
            };
            self.listener.answer(&call, verdict);
        }
    }

    /// If processes still have the filter, leaves all their further calls to a successor.
    pub(super) fn close_if_in_use(&self) -> bool {
        let moment = LETTING_GO.try_into().unwrap_or(PollTimeout::ZERO);
        let is_in_use = !self.wait(PollFlags::empty(), moment);
        if is_in_use {
            std::mem::forget(self.turn.lock());
        }
        is_in_use
    }

    /// Returns whether the filter has no process left.
    fn wait(&self, events: PollFlags, timeout: PollTimeout) -> bool {
        let mut listener = [PollFd::new(self.listener.as_fd(), events)];
        while poll(&mut listener, timeout) == Err(nix::Error::EINTR) {}
        let ended = PollFlags::POLLHUP | PollFlags::POLLERR | PollFlags::POLLNVAL;
        listener[0]
            .revents()
            .is_none_or(|events| events.intersects(ended))
    }
}

/// `None` if the daemon gives no answer.
fn ask(client: &Client, call: &Allocation) -> Option<Room> {
    let link = format!("/proc/{}/fd/{}", call.task, call.descriptor);
    let (bytes, device) = match need(Path::new(&link), call) {
        Ok(need) => need,
        // The kernel will say that there is no such descriptor.
        Err(error)
            if error.kind() == io::ErrorKind::NotFound && Path::new("/proc/self").exists() =>
        {
            (0, None)
        }
        Err(_) => (call.length, None),
    };
    if bytes == 0 || call.length > i64::MAX.cast_unsigned() {
        return Some(Room {
            granted: true,
            over_limit: false,
            message: None,
        });
    }
    let device = device.map_or_else(String::new, |device| format!("&device={device}"));
    let answer = client.get(&format!("{CONTAINMENT}/room?bytes={bytes}{device}"));
    answer.and_then(|answer| answer.parse()).ok()
}

/// The most that the call can take, and from which device unless that is a workspace.
fn need(file: &Path, call: &Allocation) -> io::Result<(u64, Option<u64>)> {
    let status = fs::metadata(file)?;
    let is_whole = status.blocks() * 512 >= status.len();
    let there = if is_whole {
        status.len().saturating_sub(call.offset)
    } else {
        0
    };
    let is_overlay = statfs(file)?.filesystem_type() == OVERLAYFS_SUPER_MAGIC;
    Ok((
        call.length.saturating_sub(there),
        (!is_overlay).then_some(status.dev()),
    ))
}
