//! Waiting for a connection's next request.
//!
//! A program that walks a tree asks again a few microseconds after each answer. Waking a thread on
//! an idle core costs several times that, so while requests come so fast the reader does not sleep.

use std::{
    fs::File,
    io::{self, ErrorKind, PipeReader, Write},
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Long enough for the program to be woken, do a little work and ask again.
const VIGIL: Duration = Duration::from_micros(150);
/// Vigils that are all in vain come down to one in this many waits.
const MOST_SKIPPED: u32 = 64;

/// Dropping it ends its [`Reception`].
pub(super) struct Opening {
    is_over: Arc<AtomicBool>,
    alarm: io::PipeWriter,
}

pub(super) struct Reception {
    is_over: Arc<AtomicBool>,
    alarm: PipeReader,
    /// It doubles with each vigil that is in vain.
    penalty: u32,
    to_skip: u32,
}

impl Reception {
    pub(super) fn new() -> io::Result<(Self, Opening)> {
        let ((alarm, ringer), is_over) = (io::pipe()?, Arc::<AtomicBool>::default());
        let reception = Self {
            is_over: is_over.clone(),
            alarm,
            penalty: 0,
            to_skip: 0,
        };
        Ok((
            reception,
            Opening {
                is_over,
                alarm: ringer,
            },
        ))
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(Relaxed)
    }

    /// Calls `read` until it has something other than `WouldBlock` to say. `None` once it is over.
    pub(super) fn receive(
        &mut self,
        device: &File,
        mut read: impl FnMut() -> io::Result<()>,
    ) -> Option<io::Result<()>> {
        let is_early = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        };
        let mut until = (self.to_skip == 0).then(|| Instant::now() + VIGIL);
        self.to_skip = self.to_skip.saturating_sub(1);
        while !self.is_over() {
            match read() {
                Err(error) if is_early(&error) => {}
                outcome => {
                    self.penalty = until.map_or(self.penalty, |_| self.penalty / 2);
                    return Some(outcome);
                }
            }
            if until.is_some_and(|until| Instant::now() < until) {
                // The program may be waiting for this very core.
                std::thread::yield_now();
                continue;
            }
            if until.take().is_some() {
                self.to_skip = self.penalty;
                self.penalty = (self.penalty * 2).clamp(1, MOST_SKIPPED);
            }
            let both = [device.as_fd(), self.alarm.as_fd()];
            // Whatever woke it, the next read tells.
            let _ = poll(
                &mut both.map(|fd| PollFd::new(fd, PollFlags::POLLIN)),
                PollTimeout::NONE,
            );
        }
        None
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        // Closing it would not do: a child may have a copy.
        let _ = self.alarm.write(&[0]);
    }
}
