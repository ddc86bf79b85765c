//! Allows or refuses each large `fallocate` of the command, which a seccomp filter intercepts, by
//! asking the daemon whether there is room.

use std::{
    fs, io,
    os::fd::AsFd,
    path::Path,
    time::{Duration, Instant},
};

use awc_protocol::{
    client::{CONTAINMENT, Client},
    containment::{GRANT_LIFETIME, Room},
};
use awc_sys::{
    mounts::MountTable,
    seccomp::{Allocation, Listener},
};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::statfs::{BTRFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, statfs},
};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use crate::output::warn;

/// How long a thread may still count as a user of its filter after it has been joined.
const FILTER_RELEASE_TIME: Duration = Duration::from_millis(20);
const GRANTED: Room = Room {
    granted: true,
    over_limit: false,
    message: None,
};

pub(super) struct FallocateGuard {
    pub listener: Listener,
    /// Held from receiving a call until that call is answered.
    answering: Mutex<()>,
}

impl FallocateGuard {
    pub(super) fn new(listener: Listener) -> Self {
        Self {
            listener,
            answering: Mutex::new(()),
        }
    }

    /// Answers calls until no process uses the filter any more.
    pub(super) fn serve(&self, client: &Client) {
        let (mut has_warned, mut unused) = (false, None::<(Allocation, Instant)>);
        while !self.wait(PollFlags::POLLIN, PollTimeout::NONE) {
            let _answering = self.answering.lock();
            let Ok(call) = self.listener.receive() else {
                continue;
            };
            // The kernel restarts an interrupted call, and asking again would reserve it twice.
            let earlier = unused.take_if(|(earlier, _)| call.repeats(earlier));
            let granted_at = earlier.map(|(_, at)| at);
            let granted_at = granted_at.filter(|at| at.elapsed() < GRANT_LIFETIME);
            let verdict = match granted_at.map_or_else(|| ask(client, &call), |_| Some(GRANTED)) {
                Some(Room { granted: true, .. }) => Ok(()),
                Some(refusal) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        warn(&refusal.message.unwrap_or_default());
                    }
                    match refusal.over_limit {
                        true => Err(libc::EDQUOT),
                        false => Err(libc::ENOSPC),
                    }
                }
                // Programs then fall back to writing the blocks, which a freeze can stop.
                None => Err(libc::EOPNOTSUPP),
            };
            if !self.listener.answer(&call, verdict) && verdict.is_ok() {
                unused = Some((call, granted_at.unwrap_or_else(Instant::now)));
            }
        }
    }

    /// Returns whether processes still use the filter. If they do, this guard stops answering for
    /// good, so that another process can take over.
    pub(super) fn stop_if_in_use(&self) -> bool {
        let moment = FILTER_RELEASE_TIME.try_into().unwrap_or(PollTimeout::ZERO);
        let is_in_use = !self.wait(PollFlags::empty(), moment);
        if is_in_use {
            std::mem::forget(self.answering.lock());
        }
        is_in_use
    }

    /// Waits for `events`, and returns whether no process uses the filter any more.
    fn wait(&self, events: PollFlags, timeout: PollTimeout) -> bool {
        let mut listener = [PollFd::new(self.listener.as_fd(), events)];
        while poll(&mut listener, timeout) == Err(nix::Error::EINTR) {}
        let ended = PollFlags::POLLHUP | PollFlags::POLLERR | PollFlags::POLLNVAL;
        let events = listener[0].revents();
        events.is_none_or(|events| events.intersects(ended))
    }
}

/// Asks the daemon whether there is room for `call`. `None` if the daemon gives no answer.
fn ask(client: &Client, call: &Allocation) -> Option<Room> {
    let (bytes, device) = match needed_space(call) {
        Ok(need) => need,
        // The descriptor does not exist, so the kernel itself will fail the call.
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

/// The most bytes that the call can allocate, and the file's device unless it is in a workspace.
fn needed_space(call: &Allocation) -> io::Result<(u64, Option<u64>)> {
    let file = format!("/proc/{}/fd/{}", call.task, call.descriptor);
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::MNT_ID;
    let status = statx(CWD, &file, AtFlags::empty(), wanted)?;
    let allocated = match status.stx_blocks * 512 >= status.stx_size {
        true => status.stx_size.saturating_sub(call.offset),
        // The file has holes, and they may be anywhere.
        false => 0,
    };
    let device = match statfs(&*file)?.filesystem_type() {
        OVERLAYFS_SUPER_MAGIC => None,
        // On btrfs a file has its subvolume's device number, and only the mount has the volume's.
        BTRFS_SUPER_MAGIC => {
            let mounts = MountTable::parse(&fs::read(format!("/proc/{}/mountinfo", call.task))?);
            let mount = mounts.0.iter().find(|mount| mount.id == status.stx_mnt_id);
            mount.map(|mount| mount.device.as_stat())
        }
        _ => Some(makedev(status.stx_dev_major, status.stx_dev_minor)),
    };
    Ok((call.length.saturating_sub(allocated), device))
}
