//! Freezes cgroups for checkpoints, and lifts only its own freezes.
//!
//! A cgroup that is frozen already is left alone, and so is one whose `cgroup.freeze` somebody else
//! writes meanwhile. A freeze is marked on the cgroup first, so the next daemon can lift it.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, ErrorKind},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::Path,
};

use parking_lot::Mutex;
use rustix::fs::{
    XattrFlags,
    inotify::{self, CreateFlags, WatchFlags},
};

use crate::{sys::tree::path_of, workspace::cgroups::write};

/// Holds the state directory of the daemon that froze it.
const FROZEN: &str = "trusted.awc.frozen";

#[derive(Default)]
pub(in crate::workspace) struct Freezer(Mutex<Holds>);

#[derive(Default)]
struct Holds {
    events: Option<OwnedFd>,
    /// By cgroup id. Workspaces can share a container, and so a freeze.
    by_id: HashMap<u64, Hold>,
    is_closed: bool,
}

struct Hold {
    cgroup: File,
    holders: usize,
    watch: Option<i32>,
    is_taken_over: bool,
}

pub(super) struct Frozen<'a>(&'a Freezer, u64);

impl Freezer {
    /// Only asks: the kernel freezes each task when it can. `None` if somebody else has asked.
    pub(super) fn freeze(
        &self,
        directory: &Path,
        state_dir: &Path,
    ) -> io::Result<Option<Frozen<'_>>> {
        let holds = &mut *self.0.lock();
        if holds.is_closed {
            return Err(io::Error::other("awcd is stopping"));
        }
        let cgroup = File::open(directory)?;
        let (id, switch) = (
            cgroup.metadata()?.ino(),
            path_of(&cgroup).join("cgroup.freeze"),
        );
        if let Some(hold) = holds.by_id.get_mut(&id) {
            hold.holders += 1;
            return Ok(Some(Frozen(self, id)));
        }
        if fs::read(&switch)? != b"0\n" {
            return Ok(None);
        }
        let events = match &mut holds.events {
            Some(events) => events,
            none => none.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?),
        };
        let mark = state_dir.as_os_str().as_encoded_bytes();
        rustix::fs::fsetxattr(&cgroup, FROZEN, mark, XattrFlags::empty())?;
        write(&switch, "1").inspect_err(|_| thaw(&cgroup, false))?;
        let hold = Hold {
            watch: inotify::add_watch(events, switch, WatchFlags::MODIFY).ok(),
            cgroup,
            holders: 1,
            is_taken_over: false,
        };
        holds.by_id.insert(id, hold);
        Ok(Some(Frozen(self, id)))
    }

    /// For a daemon that is stopping: lifts its freezes, and starts no more.
    pub(in crate::workspace) fn close(&self) {
        let holds = &mut *self.0.lock();
        holds.is_closed = true;
        Vec::from_iter(holds.by_id.keys().copied())
            .into_iter()
            .for_each(|id| holds.lift(id));
    }

    /// Lifts a freeze that an earlier daemon with this state directory left.
    pub(in crate::workspace) fn recover(directory: &Path, state_dir: &Path) {
        let mut mark = [0; 4096];
        let length = rustix::fs::getxattr(directory, FROZEN, &mut mark);
        if length.is_ok_and(|length| mark[..length] == *state_dir.as_os_str().as_encoded_bytes())
            && let Ok(cgroup) = File::open(directory)
        {
            tracing::warn!(cgroup = ?directory, "thawing what an unfinished checkpoint froze");
            thaw(&cgroup, false);
        }
    }
}

impl Holds {
    fn lift(&mut self, id: u64) {
        let Some(events) = &self.events else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while let Ok(event) = reader.next() {
            for hold in self.by_id.values_mut() {
                hold.is_taken_over |= hold.watch == Some(event.wd());
            }
        }
        if let Some(hold) = self.by_id.remove(&id) {
            // It may have gone with its cgroup.
            let _ = hold.watch.map(|watch| inotify::remove_watch(events, watch));
            thaw(&hold.cgroup, hold.is_taken_over);
        }
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let holds = &mut *self.0.0.lock();
        if let Some(hold) = holds.by_id.get_mut(&self.1) {
            hold.holders -= 1;
            if hold.holders == 0 {
                holds.lift(self.1);
            }
        }
    }
}

fn thaw(cgroup: &File, is_taken_over: bool) {
    let thawed = match is_taken_over {
        true => Ok(()),
        false => write(&path_of(cgroup).join("cgroup.freeze"), "0"),
    };
    if let Err(error) = thawed.and_then(|()| Ok(rustix::fs::fremovexattr(cgroup, FROZEN)?))
        && !has_gone(&error)
    {
        tracing::error!(%error, "cannot thaw a cgroup");
    }
}

pub(super) fn has_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
}
