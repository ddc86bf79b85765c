//! The daemon's own threads, memory and clock.

use std::{io, panic, thread, time::Duration};

use nix::time::{ClockId, clock_gettime};

/// Starts a thread that the daemon cannot do without. If it panics the process ends, to be
/// restarted: a daemon that went on would report a healthy host for ever.
pub(crate) fn spawn_vital(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let run = move || {
        if panic::catch_unwind(panic::AssertUnwindSafe(work)).is_err() {
            std::process::abort();
        }
    };
    thread::Builder::new()
        .name(name.into())
        .spawn(run)
        .map(drop)
}

/// Hands freed heap back to the kernel. Parsing BTF leaves tens of MiB of it.
pub(crate) fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The clock that the probes read.
pub(crate) fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .expect("Linux always has the monotonic clock")
        .into()
}
