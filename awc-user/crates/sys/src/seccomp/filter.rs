//! Builds and installs the filter's program.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use libc::{ENOSYS, EOPNOTSUPP, sock_filter};
use nix::errno::Errno;

use super::{
    Listener,
    abi::{Abi, COMPAT, COMPAT_SENDFILE_32, NATIVE},
};

/// A write or a copy up to this size needs no verdict: a freeze waits only milliseconds for it.
pub const UNCHECKED_WRITE_BYTES: u32 = 4 << 20;
/// An `fallocate` up to this size needs no verdict: in a loop, it is no faster than writing.
const UNCHECKED_FALLOCATE_BYTES: u32 = 16 << 10;
/// The `fallocate` modes that punch a hole, collapse a range and insert a range.
const TAKES_NO_SPACE: u32 = 0x02 | 0x08 | 0x20;
/// The low halves of `FS_IOC_` `FSSETXATTR`, `SETFLAGS`, `RESVSP`, `RESVSP64` and `ZERO_RANGE`.
const REFUSED_IOCTLS: [u32; 5] = [0x5820, 0x6602, 0x5828, 0x582a, 0x5839];

/// These two system call numbers are the same on every architecture.
const IO_URING_SETUP: u32 = 425;
const FILE_SETATTR: u32 = 469;
/// x32's calls are numbered from here.
const X32: u32 = 1 << 30;

/// Offsets in `struct seccomp_data`. An argument's low half comes first.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const fn argument(index: u32) -> u32 {
    16 + 8 * index
}

type Code = Vec<sock_filter>;

fn instruction(code: u32, k: u32, skipped_unless: usize) -> Code {
    vec![sock_filter {
        code: code.try_into().expect("an opcode has 16 bits"),
        jt: 0,
        jf: skipped_unless.try_into().expect("the filter is short"),
        k,
    }]
}

fn load(offset: u32) -> Code {
    instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0)
}

fn ret(action: u32) -> Code {
    instruction(libc::BPF_RET | libc::BPF_K, action, 0)
}

fn fail(errno: i32) -> Code {
    ret(libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

/// Runs `then`, which must end in a return, if the loaded word passes the test.
fn when(test: u32, value: u32, then: &[Code]) -> Code {
    let then = then.concat();
    let jump = instruction(libc::BPF_JMP | test | libc::BPF_K, value, then.len());
    [jump, then].concat()
}

fn allow() -> Code {
    ret(libc::SECCOMP_RET_ALLOW)
}

/// Runs `then` if the argument at `index` is above `most`, and otherwise allows the call.
fn if_above(index: u32, most: u32, then: &Code) -> Code {
    let then = std::slice::from_ref(then);
    [
        load(argument(index) + 4),
        when(libc::BPF_JGT, 0, then),
        load(argument(index)),
        when(libc::BPF_JGT, most, then),
        allow(),
    ]
    .concat()
}

/// `allocate` decides an `fallocate` that takes space, and `large_write` a large write or copy.
fn rules(abi: &Abi, allocate: Code, large_write: &Code) -> Code {
    let is = libc::BPF_JEQ;
    let by_count = |number, index| {
        let rule = if_above(index, UNCHECKED_WRITE_BYTES, large_write);
        when(is, number, &[rule])
    };
    let fallocate = [
        load(argument(1)),
        when(libc::BPF_JSET, TAKES_NO_SPACE, &[allow()]),
        allocate,
    ];
    let ioctl = [
        load(argument(1)),
        instruction(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, 0xffff, 0),
        (REFUSED_IOCTLS.map(|request| when(is, request, &[fail(EOPNOTSUPP)]))).concat(),
        allow(),
    ];
    let calls = [
        load(NUMBER),
        by_count(abi.write, 2),
        by_count(abi.pwrite64, 2),
        by_count(abi.sendfile, 3),
        match abi.architecture == COMPAT.architecture {
            true => by_count(COMPAT_SENDFILE_32, 3),
            false => Code::new(),
        },
        by_count(abi.copy_file_range, 4),
        when(is, abi.fallocate, &fallocate),
        when(is, abi.ioctl, &ioctl),
        when(is, IO_URING_SETUP, &[fail(ENOSYS)]),
        when(is, FILE_SETATTR, &[fail(ENOSYS)]),
        when(libc::BPF_JSET, X32, &[fail(ENOSYS)]),
        allow(),
    ];
    when(is, abi.architecture, &calls)
}

fn install(large_fallocate: &Code, large_write: &Code, flags: libc::c_ulong) -> io::Result<i32> {
    let by_length = if_above(3, UNCHECKED_FALLOCATE_BYTES, large_fallocate);
    let mut code = [
        load(ARCHITECTURE),
        rules(&NATIVE, by_length, large_write),
        rules(&COMPAT, fail(EOPNOTSUPP), large_write),
        fail(ENOSYS),
    ]
    .concat();
    let program = libc::sock_fprog {
        len: code.len().try_into().expect("the filter is short"),
        filter: code.as_mut_ptr(),
    };
    // The filter is not a defence against speculation, and should not cost as one.
    let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: `program` describes `code`, and the kernel copies both.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    Errno::result(result)?.try_into().map_err(io::Error::other)
}

/// Filters this thread and all that it starts. A chain of filters can have only one listener, so
/// under another one this returns `None`. A large `fallocate` then fails as unsupported, and large
/// writes and copies are left to the other filter.
pub fn confine() -> io::Result<Option<Listener>> {
    let listen = || {
        let ask = ret(libc::SECCOMP_RET_USER_NOTIF);
        // Programs do not expect EINTR from a file. With this flag, only a fatal signal ends the
        // wait of a call that the listener has received.
        let killable = libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        install(
            &ask,
            &ask,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | killable,
        )
    };
    let listener = listen().or_else(|error| match error.raw_os_error() {
        // Without CAP_SYS_ADMIN, the kernel requires `no_new_privs`.
        Some(libc::EACCES) => nix::sys::prctl::set_no_new_privs()
            .map_err(Into::into)
            .and_then(|()| listen()),
        _ => Err(error),
    });
    match listener {
        // SAFETY: the call has just returned this descriptor, and nothing else owns it.
        Ok(fd) => Ok(Some(Listener(unsafe { OwnedFd::from_raw_fd(fd) }))),
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
            install(&fail(EOPNOTSUPP), &allow(), 0).map(|_| None)
        }
        Err(error) => Err(error),
    }
}
