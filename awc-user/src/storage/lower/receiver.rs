//! Waits for a connection's next request, by spinning briefly and then sleeping.
//!
//! A program that walks a tree sends its next request a few microseconds after each reply. Waking a
//! thread on an idle core takes several times as long, so the reader spins while requests keep up.

use std::{
    fs::File,
    io::{
        self,
        ErrorKind::{Interrupted, WouldBlock},
        PipeReader, Write,
    },
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Long enough for the program to be woken, do a little work and ask again.
const SPIN: Duration = Duration::from_micros(150);
/// While spinning finds no request, the reader backs off until it spins once in this many waits.
const MAX_SKIPPED_SPINS: u32 = 64;

/// Dropping this guard stops its [`Receiver`].
pub(super) struct StopGuard(Arc<AtomicBool>, io::PipeWriter);

pub(super) struct Receiver {
    is_stopped: Arc<AtomicBool>,
    wake_pipe: PipeReader,
    /// How many spins to skip after the next one that finds no request. It doubles each time.
    backoff: u32,
    spins_to_skip: u32,
}

impl Receiver {
    pub(super) fn new() -> io::Result<(Self, StopGuard)> {
        let (wake_pipe, waker) = io::pipe()?;
        let is_stopped = Arc::<AtomicBool>::default();
        let receiver = Self {
            is_stopped: is_stopped.clone(),
            wake_pipe,
            backoff: 0,
            spins_to_skip: 0,
        };
        Ok((receiver, StopGuard(is_stopped, waker)))
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    /// Calls `read` until it returns anything but `WouldBlock`. Returns `None` once stopped.
    pub(super) fn receive(
        &mut self,
        device: &File,
        mut read: impl FnMut() -> io::Result<()>,
    ) -> Option<io::Result<()>> {
        let mut spin_until = (self.spins_to_skip == 0).then(|| Instant::now() + SPIN);
        self.spins_to_skip = self.spins_to_skip.saturating_sub(1);
        while !self.is_stopped() {
            match read() {
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
                outcome => {
                    self.backoff = spin_until.map_or(self.backoff, |_| self.backoff / 2);
                    return Some(outcome);
                }
            }
            if spin_until.is_some_and(|spin_until| Instant::now() < spin_until) {
                // The program that sends the requests may be waiting for this core.
                std::thread::yield_now();
                continue;
            }
            if spin_until.take().is_some() {
                self.spins_to_skip = self.backoff;
                self.backoff = (self.backoff * 2).clamp(1, MAX_SKIPPED_SPINS);
            }
            let both = [device.as_fd(), self.wake_pipe.as_fd()];
            let mut both = both.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            // The result does not matter: the next read shows whether a request has come.
            let _ = poll(&mut both, PollTimeout::NONE);
        }
        None
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        let Self(is_stopped, waker) = self;
        is_stopped.store(true, Relaxed);
        // Closing the pipe is not enough, because a child may have a copy. The write fails only if
        // the receiver has gone, which then needs no waking.
        let _ = waker.write(&[0]);
    }
}
