//! Answers for each large `fallocate` of the command, by asking the daemon whether there is room.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::{
    fs,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, statfs};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use super::warn;
use crate::client::{CONTAINMENT, Client};
use awc_protocol::containment::PROMISED_FOR;
use awc_protocol::containment::Room;
use awc_sys::mounts::MountTable;
use awc_sys::seccomp::{Allocation, Listener};

/// A thread has let go of its filter only a moment after it has been joined.
const LETTING_GO: Duration = Duration::from_millis(20);
const GRANTED: Room = Room {
    granted: true,
    over_limit: false,
    message: None,
};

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
        let (mut has_warned, mut unused) = (false, None::<(Allocation, Instant)>);
        while !self.wait(PollFlags::POLLIN, PollTimeout::NONE) {
            let _turn = self.turn.lock();
            let Ok(call) = self.listener.receive() else {
                continue;
            };
            // The kernel restarts a call that was interrupted. Asking again would count it twice.
            let earlier = unused.take_if(|(earlier, _)| call.repeats(earlier));
            let granted_at = earlier
                .map(|(_, at)| at)
                .filter(|at| at.elapsed() < PROMISED_FOR);
            let verdict = match granted_at.map_or_else(|| ask(client, &call), |_| Some(GRANTED)) {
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
            if !self.listener.answer(&call, verdict) && verdict.is_ok() {
                unused = Some((call, granted_at.unwrap_or_else(Instant::now)));
            }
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
    let (bytes, device) = match need(call) {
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
        return Some(GRANTED);
    }
    let device = device.map_or_else(String::new, |device| format!("&device={device}"));
    let answer = client.get(&format!("{CONTAINMENT}/room?bytes={bytes}{device}"));
    answer.and_then(|answer| answer.parse()).ok()
}

/// The most that the call can take, and from which device unless that is a workspace.
fn need(call: &Allocation) -> io::Result<(u64, Option<u64>)> {
    let file = format!("/proc/{}/fd/{}", call.task, call.descriptor);
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
    let status = statx(CWD, &file, AtFlags::empty(), wanted)?;
    let is_whole = status.stx_blocks * 512 >= status.stx_size;
    let there = if is_whole {
        status.stx_size.saturating_sub(call.offset)
    } else {
        0
    };
    let device = match statfs(&*file)?.filesystem_type() {
        OVERLAYFS_SUPER_MAGIC => None,
        // A file there has its subvolume's device, and only the mount has the volume's.
        BTRFS_SUPER_MAGIC => {
            let mounts = MountTable::parse(&fs::read(format!("/proc/{}/mountinfo", call.task))?);
            let mount = mounts.0.iter().find(|mount| mount.id == status.stx_mnt_id);
            mount.map(|mount| mount.device.as_stat())
        }
        _ => Some(makedev(status.stx_dev_major, status.stx_dev_minor)),
    };
    Ok((call.length.saturating_sub(there), device))
}
