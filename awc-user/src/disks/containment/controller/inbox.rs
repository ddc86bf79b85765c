//! The controller's queue of messages, which no sender can keep it from reading.
//!
//! A thread that blocks on a plain channel is woken under the channel's lock. The controller would
//! take the sender's core at that moment, and then wait for the lock until the sender, which has a
//! lower priority, got a core again. So the controller only polls the channel, and parks its thread.

use std::{
    sync::{Arc, OnceLock, mpsc},
    thread::{self, Thread},
    time::Duration,
};

use awc_sys::process::monotonic;

use super::Message;

#[derive(Clone)]
pub(in crate::disks::containment) struct Sender(mpsc::Sender<Message>, Arc<OnceLock<Thread>>);

pub(in crate::disks::containment) struct Inbox(mpsc::Receiver<Message>, Arc<OnceLock<Thread>>);

pub(in crate::disks::containment) fn channel() -> (Sender, Inbox) {
    let ((sender, receiver), reader) = (mpsc::channel(), Arc::default());
    (Sender(sender, Arc::clone(&reader)), Inbox(receiver, reader))
}

impl Sender {
    pub(in crate::disks::containment) fn send(&self, message: Message) {
        // The controller's thread never ends, so this cannot fail.
        let _ = self.0.send(message);
        self.1.get().into_iter().for_each(Thread::unpark);
    }
}

impl Inbox {
    /// Returns `None` if no message comes within `timeout`. Only one thread may ever call this.
    pub(super) fn receive(&self, timeout: Duration) -> Option<Message> {
        self.1.get_or_init(thread::current);
        let deadline = monotonic().saturating_add(timeout);
        loop {
            if let Ok(message) = self.0.try_recv() {
                return Some(message);
            }
            thread::park_timeout(deadline.checked_sub(monotonic())?);
        }
    }
}
