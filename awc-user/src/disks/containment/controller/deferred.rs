//! Work that the controller leaves to another thread, which does it in order: recording events,
//! publishing reports and starting scans. Each takes locks that threads of normal priority hold too.
//! Such a thread can wait tens of milliseconds for a core, and the writers would go on meanwhile.

use std::{io, sync::mpsc};

use awc_sys::process::spawn_high_priority;

#[derive(Clone)]
pub(in crate::disks::containment) struct Deferred(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Deferred {
    pub(in crate::disks::containment) fn start() -> io::Result<Self> {
        let (sender, queue) = mpsc::channel();
        let this = Self(sender);
        spawn_high_priority("deferred", move || {
            queue.into_iter().for_each(|work| work())
        })?;
        Ok(this)
    }

    pub(super) fn run(&self, work: impl FnOnce() + Send + 'static) {
        // The thread never ends, so this cannot fail.
        let _ = self.0.send(Box::new(work));
    }
}
