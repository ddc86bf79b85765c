//! The gate: the process that answers the calls which the command's seccomp filter holds.
//!
//! Once nobody holds a filter's listener, the kernel fails each of those calls with ENOSYS, even a
//! write to a pipe. So the gate has a session of its own, where neither job control nor a signal to
//! the command's group reaches it, and it ends only after the filter's last process.

use std::{
    io,
    os::fd::AsFd,
    process::{Command, Stdio},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use awc_protocol::client::Client;
use awc_sys::seccomp::{Call, Listener};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    unistd::setsid,
};

use super::{need, verdicts::Verdicts};
use crate::output::warn;

/// How long a thread may still count as a user of its filter after it has been joined.
const FILTER_RELEASE_TIME: Duration = Duration::from_millis(20);
/// How long `awc run` waits for the last messages of a gate that has no process left to serve.
const EXIT_TIME: Duration = Duration::from_secs(1);
/// The most calls that wait for the daemon on threads of their own.
const MOST_THREADS: usize = 32;

/// The gate as `awc run` sees it.
pub(super) struct Gate {
    listener: Arc<Listener>,
    /// Disconnects when the gate has ended and its messages have been printed.
    ended: mpsc::Receiver<()>,
}

impl Gate {
    /// Starts `command`, which must call [`run`]. The calling thread must not have the filter. If
    /// the gate cannot start or is killed, this process answers in its place, with `client`.
    pub(super) fn start(command: Command, listener: Listener, client: Client) -> io::Result<Self> {
        let listener = Arc::new(listener);
        let (running, ended) = mpsc::channel();
        let shared = listener.clone();
        thread::Builder::new().spawn(move || {
            let _running = running;
            if let Err(error) = attend(command, &shared) {
                warn(&format!(
                    "the process that checks large writes failed ({error}), so they will fail in \
                     any process that the command leaves running"
                ));
                serve(shared, client);
            }
        })?;
        Ok(Self { listener, ended })
    }

    /// Waits for the gate to end, unless the command has left processes running.
    pub(super) fn finish(self) {
        let moment = FILTER_RELEASE_TIME.try_into().unwrap_or(PollTimeout::ZERO);
        if is_unused(&self.listener, PollFlags::empty(), moment) {
            // Nothing is ever sent, so the result is a disconnection or a timeout.
            let _ = self.ended.recv_timeout(EXIT_TIME);
        }
    }
}

/// Runs the gate and prints its messages. The gate does not get this process's own stderr, because
/// whoever reads that would have to wait for the processes that the command leaves running.
fn attend(mut command: Command, listener: &Listener) -> io::Result<()> {
    let mut gate = (command.stdin(listener.0.try_clone()?))
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .current_dir("/")
        .spawn()?;
    if let Some(mut messages) = gate.stderr.take() {
        // If stderr is gone, there is nowhere left to report that.
        let _ = io::copy(&mut messages, &mut io::LineWriter::new(io::stderr()));
    }
    let status = gate.wait()?;
    match status.success() {
        true => Ok(()),
        false => Err(io::Error::other(status.to_string())),
    }
}

/// The gate's own work. Its stdin is the listener.
pub(super) fn run(client: Client) -> io::Result<()> {
    // Stopping a service sends SIGTERM to all of its processes, and the command may write after it.
    super::handled().thread_block()?;
    setsid()?;
    let listener = Listener(io::stdin().as_fd().try_clone_to_owned()?);
    serve(Arc::new(listener), client);
    Ok(())
}

/// Answers calls until no process uses the filter any more. A signal can interrupt a call that has
/// not been received yet, so this thread leaves whatever may be slow to other threads.
fn serve(listener: Arc<Listener>, client: Client) {
    listener.wake_on_the_same_cpu();
    let verdicts = Arc::new(Verdicts::new(client));
    let decide = |call: Call| {
        let (listener, verdicts) = (listener.clone(), verdicts.clone());
        move || listener.answer(&call, verdicts.decide(&call))
    };
    while !is_unused(&listener, PollFlags::POLLIN, PollTimeout::NONE) {
        let Ok(call) = listener.receive() else {
            continue;
        };
        if need::is_harmless(&call) {
            listener.answer(&call, Ok(()));
        } else if Arc::strong_count(&verdicts) > MOST_THREADS
            || thread::Builder::new().spawn(decide(call)).is_err()
        {
            decide(call)();
        }
    }
}

/// Waits for `events`, and returns whether no process uses the filter any more.
fn is_unused(listener: &Listener, events: PollFlags, timeout: PollTimeout) -> bool {
    let mut listener = [PollFd::new(listener.as_fd(), events)];
    loop {
        let polled = poll(&mut listener, timeout);
        let events = listener[0].revents().unwrap_or(PollFlags::POLLNVAL);
        // The listener reports POLLERR when a signal or a freeze interrupts the wait for its lock.
        if polled != Err(nix::Error::EINTR) && !events.contains(PollFlags::POLLERR) {
            return events.intersects(PollFlags::POLLHUP | PollFlags::POLLNVAL);
        }
    }
}
