//! Turns a soak step that hangs into a failure. A read in a workspace waits for as long as its
//! daemon is dead or stuck, so the watchdog aborts the sandbox's FUSE connections to fail that
//! read.

use super::machine::mount_points;
use awc_tests::{Sandbox, test_timeout};
use nix::mount::{MntFlags, umount2};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread;

/// A handle to the watchdog's thread, which ends when the handle is dropped.
pub(super) struct Watchdog(Sender<()>);

impl Watchdog {
    pub(super) fn start(sandbox: &Sandbox) -> Self {
        let (sender, progress) = channel();
        let (top, limit) = (sandbox.path().to_owned(), test_timeout() * 2);
        thread::spawn(move || {
            loop {
                match progress.recv_timeout(limit) {
                    Ok(()) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        println!(
                            "    the step has taken {limit:?}, so the watchdog aborts the mounts"
                        );
                        for point in mount_points("fuse.awc", &top) {
                            umount2(&point, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH).ok();
                        }
                    }
                }
            }
        });
        Self(sender)
    }

    pub(super) fn note_progress(&self) {
        self.0.send(()).unwrap();
    }
}
