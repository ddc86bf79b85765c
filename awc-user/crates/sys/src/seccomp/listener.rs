//! Receives the calls that the filter holds, decodes their arguments, and answers them.

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use nix::errno::Errno;

use super::abi::{COMPAT, COMPAT_PWRITE_OFFSET, COMPAT_SENDFILE_32, NATIVE};

/// The listener is readable while a call waits, and hangs up once no task has the filter.
pub struct Listener(pub OwnedFd);

/// A system call that is waiting for its verdict.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    id: u64,
    pub task: u32,
    pub operation: Operation,
    /// The descriptor that the call writes to.
    pub descriptor: u32,
    pub offset: Offset,
    pub length: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// `fallocate`.
    Allocate,
    /// `write` or `pwrite64`.
    Write,
    /// `copy_file_range` or `sendfile`, which reads from the descriptor `source` at `offset`.
    Copy { source: u32, offset: Offset },
}

/// Where in a file a call starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    /// At the descriptor's own position.
    Current,
    At(u64),
    /// At the number, `bytes` wide, that is at `address` in the caller's memory.
    InMemory {
        address: u64,
        bytes: usize,
    },
}

impl Offset {
    fn behind(address: u64, bytes: usize) -> Self {
        match address {
            0 => Self::Current,
            _ => Self::InMemory { address, bytes },
        }
    }
}

impl Call {
    fn decode(held: &libc::seccomp_notif) -> Self {
        let is_compat = held.data.arch == COMPAT.architecture;
        let (abi, args) = match is_compat {
            true => (&COMPAT, held.data.args.map(|arg| arg & 0xffff_ffff)),
            false => (&NATIVE, held.data.args),
        };
        // The kernel ignores the high half of a descriptor.
        let descriptor = |index: usize| (args[index] & 0xffff_ffff) as u32;
        let copy = |source, offset, bytes| Operation::Copy {
            source: descriptor(source),
            offset: Offset::behind(offset, bytes),
        };
        let (operation, target, offset, length) = match held.data.nr.cast_unsigned() {
            number if number == abi.write => (Operation::Write, 0, Offset::Current, args[2]),
            number if number == abi.pwrite64 => {
                let offset = match is_compat {
                    true => args[COMPAT_PWRITE_OFFSET] | (args[COMPAT_PWRITE_OFFSET + 1] << 32),
                    false => args[3],
                };
                (Operation::Write, 0, Offset::At(offset), args[2])
            }
            number if number == abi.copy_file_range => {
                (copy(0, args[1], 8), 2, Offset::behind(args[3], 8), args[4])
            }
            number if number == abi.sendfile => (copy(1, args[2], 8), 0, Offset::Current, args[3]),
            COMPAT_SENDFILE_32 if is_compat => (copy(1, args[2], 4), 0, Offset::Current, args[3]),
            // `fallocate` is the only other call that the filter holds.
            _ => (Operation::Allocate, 0, Offset::At(args[2]), args[3]),
        };
        Self {
            id: held.id,
            task: held.pid,
            operation,
            descriptor: descriptor(target),
            offset,
            length,
        }
    }
}

impl Listener {
    /// Makes the caller and the listener hand one CPU to each other, instead of waking a second
    /// CPU. Linux before 6.6 refuses the request, and each call then merely takes longer.
    pub fn wake_on_the_same_cpu(&self) {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        let request = libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS;
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request, SYNC_WAKE_UP) };
    }

    /// Fails if the caller was interrupted or killed meanwhile.
    pub fn receive(&self) -> io::Result<Call> {
        // SAFETY: the struct holds only integers.
        let mut held: libc::seccomp_notif = unsafe { mem::zeroed() };
        let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
        // SAFETY: this request fills a `seccomp_notif`.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut held) })?;
        Ok(Call::decode(&held))
    }

    /// Lets the call proceed, or fails it with an errno. Does nothing if the caller has been killed.
    pub fn answer(&self, call: &Call, verdict: Result<(), i32>) {
        const CONTINUE: u32 = 1;
        let mut answer = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: verdict.err().map_or(0, |errno| -errno),
            flags: verdict.map_or(0, |()| CONTINUE),
        };
        let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
        // SAFETY: this request reads a `seccomp_notif_resp`.
        let mut send = || unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut answer) };
        // A stop or a freeze of this process can interrupt the request, and the caller still waits.
        while Errno::result(send()) == Err(Errno::EINTR) {}
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
