//! The one place that writes `cgroup.freeze`. A cgroup stays frozen for as long as a checkpoint pauses
//! it or containment holds it, so neither lifts the other's freeze.
//!
//! A cgroup that somebody else has frozen is left alone, and so is one that they freeze as well. A
//! freeze is marked on the cgroup first. That takes no disk, and lets the next daemon lift a pause
//! and take over a hold.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File},
    io,
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use parking_lot::Mutex;
use rustix::fs::{
    XattrFlags, fremovexattr, fsetxattr,
    inotify::{self, CreateFlags, WatchFlags},
};

use awc_sys::{
    cgroup::{has_gone, write},
    tree::path_of,
};

/// Holds the state directory of the daemon that froze it.
const FROZEN: &str = "trusted.awc.frozen";
/// Says why, if it is for containment.
const HELD: &str = "trusted.awc.held";

#[derive(Default)]
pub(crate) struct Freezer {
    /// Set once an earlier daemon's freezes have been dealt with.
    pub(super) state_dir: OnceLock<PathBuf>,
    freezes: Mutex<Freezes>,
}

#[derive(Default)]
struct Freezes {
    events: Option<OwnedFd>,
    /// By cgroup id. Workspaces can share a container, and so a freeze.
    by_id: HashMap<u64, Freeze>,
    is_closed: bool,
}

struct Freeze {
    cgroup: File,
    pauses: usize,
    /// Containment's record.
    held: Option<Vec<u8>>,
    watch: Option<i32>,
    is_taken_over: bool,
}

pub(crate) struct Paused<'a>(&'a Freezer, u64);

impl Freezer {
    /// Only asks: the kernel freezes each task when it can. `None` if somebody else has asked.
    pub(crate) fn pause(&self, directory: &Path) -> io::Result<Option<Paused<'_>>> {
        let state_dir = self.state_dir.wait();
        let freezes = &mut *self.freezes.lock();
        if freezes.is_closed {
            return Err(io::Error::other("awcd is stopping"));
        }
        Ok(freezes.freeze(directory, state_dir)?.map(|(id, freeze)| {
            freeze.pauses += 1;
            Paused(self, id)
        }))
    }

    /// Likewise, until the id that it returns is released. Holding again undoes anybody's thaw.
    pub(super) fn hold(&self, directory: &Path, record: &[u8]) -> io::Result<Option<u64>> {
        let freezes = &mut *self.freezes.lock();
        let Some((id, freeze)) = freezes.freeze(directory, self.state_dir.wait())? else {
            return Ok(None);
        };
        if freeze.held.replace(record.into()).as_deref() != Some(record)
            && let Err(error) = fsetxattr(&freeze.cgroup, HELD, record, XattrFlags::empty())
        {
            tracing::error!(cgroup = ?directory, %error, "a restart will forget this freeze");
        }
        Ok(Some(id))
    }

    pub(super) fn release(&self, id: u64) {
        self.freezes.lock().change(id, |freeze| {
            freeze.held = None;
            // It may have gone with its cgroup.
            let _ = fremovexattr(&freeze.cgroup, HELD);
        });
    }

    /// For a daemon that is stopping: lifts its pauses, and starts no more. Holds stay.
    pub(crate) fn close(&self) {
        let freezes = &mut *self.freezes.lock();
        freezes.is_closed = true;
        for id in Vec::from_iter(freezes.by_id.keys().copied()) {
            freezes.change(id, |freeze| freeze.pauses = 0);
        }
    }

    /// Lifts a pause that an earlier daemon left, or takes over its hold and returns the record.
    pub(super) fn recover(&self, directory: &Path, state_dir: &Path) -> Option<(u64, Vec<u8>)> {
        let read = |name| {
            let length = rustix::fs::getxattr_query(directory, name).ok()?;
            let mut value = vec![0; length];
            rustix::fs::getxattr(directory, name, &mut value[..]).ok()?;
            Some(value)
        };
        read(FROZEN).filter(|mark| mark == state_dir.as_os_str().as_encoded_bytes())?;
        let cgroup = File::open(directory).ok()?;
        let Some(record) = read(HELD) else {
            tracing::warn!(cgroup = ?directory, "thawing what an unfinished checkpoint froze");
            thaw(&cgroup, false);
            return None;
        };
        let (id, freezes) = (cgroup.metadata().ok()?.ino(), &mut *self.freezes.lock());
        let mut freeze = Freeze::watched(cgroup, &mut freezes.events);
        freeze.held = Some(record.clone());
        freezes.by_id.insert(id, freeze);
        Some((id, record))
    }
}

impl Freeze {
    fn watched(cgroup: File, events: &mut Option<OwnedFd>) -> Self {
        if events.is_none() {
            *events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let watch = |events| inotify::add_watch(events, switch(&cgroup), WatchFlags::MODIFY).ok();
        Self {
            watch: events.as_ref().and_then(watch),
            cgroup,
            pauses: 0,
            held: None,
            is_taken_over: false,
        }
    }
}

impl Freezes {
    fn freeze(
        &mut self,
        directory: &Path,
        state_dir: &Path,
    ) -> io::Result<Option<(u64, &mut Freeze)>> {
        let cgroup = File::open(directory)?;
        let id = cgroup.metadata()?.ino();
        if fs::read(switch(&cgroup))? == b"0\n" {
            let mark = state_dir.as_os_str().as_encoded_bytes();
            fsetxattr(&cgroup, FROZEN, mark, XattrFlags::empty())?;
            write(&switch(&cgroup), "1").inspect_err(|_| thaw(&cgroup, false))?;
            self.note_others_writes();
            match self.by_id.entry(id) {
                Entry::Occupied(known) => known.into_mut().is_taken_over = false,
                Entry::Vacant(new) => drop(new.insert(Freeze::watched(cgroup, &mut self.events))),
            }
        }
        Ok(self.by_id.get_mut(&id).map(|freeze| (id, freeze)))
    }

    fn note_others_writes(&mut self) {
        let Some(events) = &self.events else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        while let Ok(event) = reader.next() {
            for freeze in self.by_id.values_mut() {
                freeze.is_taken_over |= freeze.watch == Some(event.wd());
            }
        }
    }

    /// Thaws the cgroup if nobody wants it frozen afterwards.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Freeze)) {
        self.note_others_writes();
        let Entry::Occupied(mut known) = self.by_id.entry(id) else {
            return;
        };
        change(known.get_mut());
        if known.get().pauses == 0 && known.get().held.is_none() {
            let freeze = known.remove();
            if let Some((events, watch)) = self.events.as_ref().zip(freeze.watch) {
                // It may have gone with its cgroup.
                let _ = inotify::remove_watch(events, watch);
            }
            thaw(&freeze.cgroup, freeze.is_taken_over);
        }
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        let freezes = &mut *self.0.freezes.lock();
        freezes.change(self.1, |freeze| {
            freeze.pauses = freeze.pauses.saturating_sub(1)
        });
    }
}

fn switch(cgroup: &File) -> PathBuf {
    path_of(cgroup).join("cgroup.freeze")
}

fn thaw(cgroup: &File, is_taken_over: bool) {
    let thawed = match is_taken_over {
        true => Ok(()),
        false => write(&switch(cgroup), "0"),
    };
    if let Err(error) = thawed.and_then(|()| Ok(fremovexattr(cgroup, FROZEN)?))
        && !has_gone(&error)
    {
        tracing::error!(%error, "cannot thaw a cgroup");
    }
}
