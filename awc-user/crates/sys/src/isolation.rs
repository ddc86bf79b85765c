//! Runs work in isolation from the daemon: with its own descriptor table, or in its own process.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    panic, thread,
};

use nix::{
    sched::{CloneFlags, clone, unshare},
    sys::{
        signal::{SigSet, SigmaskHow},
        wait::{WaitPidFlag, waitpid},
    },
};

const STACK_BYTES: usize = 64 << 10;

/// Runs `work` on a thread with its own copy of the descriptor table, so that a child which another
/// thread starts meanwhile cannot inherit a descriptor of a mount and keep that busy.
///
/// `work` can use the descriptors that are open now. It must close those that it opens, and no
/// others. This call blocks.
pub fn with_own_descriptors<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let isolated = || Ok(unshare(CloneFlags::CLONE_FILES).map(|()| work())?);
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("mounting".into());
        let outcome = thread.spawn_scoped(scope, isolated)?.join();
        outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
}

/// Runs `work`, which may wait for a lower, in a child process with only the descriptors in `kept`.
///
/// Not even SIGKILL ends a wait for a FUSE request that the server has read. If a thread of the
/// daemon waited so, a killed daemon could not exit, and the next daemon, which would answer the
/// request, could not start. The child can outlive the daemon, and blocks every signal that it can.
///
/// # Safety
///
/// `work` shares our memory while other threads run, and perhaps after they have died. It may make
/// system calls, and must not allocate, take a lock or panic.
pub(super) unsafe fn in_child<T, const N: usize>(
    kept: [BorrowedFd<'_>; N],
    work: impl Fn() -> T,
) -> io::Result<T> {
    let mut kept = kept.map(|descriptor| descriptor.as_raw_fd().cast_unsigned());
    kept.sort_unstable();
    let (mut outcome, mut stack) = (None, vec![0; STACK_BYTES]);
    let child = Box::new(|| {
        let mut first = 0;
        for end in kept.iter().copied().chain([u32::MAX]) {
            if first < end {
                // SAFETY: these are the child's own copies, which nothing will use or drop.
                unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) };
            }
            first = end.saturating_add(1);
        }
        outcome = Some(work());
        0
    });
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread sleeps until the child has gone, so the child has what it borrows, and
    // the thread-local storage, to itself. The caller vouches for the rest.
    let started = unsafe { clone(child, &mut stack, flags, None) };
    mask.thread_set_mask()?;
    waitpid(started?, Some(WaitPidFlag::__WALL))?;
    outcome.ok_or_else(|| io::Error::other("the child process that accessed the lower was killed"))
}
