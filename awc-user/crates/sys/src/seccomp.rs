//! The system call filter of `awc run`. A freeze cannot interrupt a call, and one `fallocate` can
//! take any amount of space, so a large one waits for a verdict from the filter's listener. Other
//! calls that preallocate space, or that move a file out of its quota project, fail as unsupported.

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use libc::{ENOSYS, EOPNOTSUPP, sock_filter};
use nix::errno::Errno;

/// An `fallocate` up to this size needs no verdict: in a loop, it is no faster than writing.
const UNCHECKED_BYTES: u32 = 16 << 10;
/// The `fallocate` modes that punch a hole, collapse a range and insert a range.
const TAKES_NO_SPACE: u32 = 0x02 | 0x08 | 0x20;
/// The low halves of `FS_IOC_` `FSSETXATTR`, `SETFLAGS`, `RESVSP`, `RESVSP64` and `ZERO_RANGE`.
const REFUSED_IOCTLS: [u32; 5] = [0x5820, 0x6602, 0x5828, 0x582a, 0x5839];

/// These two system call numbers are the same on every architecture.
const IO_URING_SETUP: u32 = 425;
const FILE_SETATTR: u32 = 469;
/// x32's calls are numbered from here.
const X32: u32 = 1 << 30;

/// An `AUDIT_ARCH_*` value, and that architecture's numbers for `fallocate` and `ioctl`.
struct Abi(u32, u32, u32);

/// The native ABI, and that of 32-bit programs.
#[cfg(target_arch = "x86_64")]
const ABIS: [Abi; 2] = [Abi(0xc000_003e, 285, 16), Abi(0x4000_0003, 324, 54)];
#[cfg(target_arch = "aarch64")]
const ABIS: [Abi; 2] = [Abi(0xc000_00b7, 47, 29), Abi(0x4000_0028, 352, 54)];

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

fn rules(abi: &Abi, large_fallocate: &Code) -> Code {
    let &Abi(architecture, fallocate_number, ioctl_number) = abi;
    let (is, allow) = (libc::BPF_JEQ, || ret(libc::SECCOMP_RET_ALLOW));
    let fallocate = [
        load(argument(1)),
        when(libc::BPF_JSET, TAKES_NO_SPACE, &[allow()]),
        large_fallocate.clone(),
    ];
    let ioctl = [
        load(argument(1)),
        instruction(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, 0xffff, 0),
        (REFUSED_IOCTLS.map(|request| when(is, request, &[fail(EOPNOTSUPP)]))).concat(),
        allow(),
    ];
    let calls = [
        load(NUMBER),
        when(is, fallocate_number, &fallocate),
        when(is, ioctl_number, &ioctl),
        when(is, IO_URING_SETUP, &[fail(ENOSYS)]),
        when(is, FILE_SETATTR, &[fail(ENOSYS)]),
        when(libc::BPF_JSET, X32, &[fail(ENOSYS)]),
        allow(),
    ];
    when(is, architecture, &calls)
}

fn install(if_large: Code, flags: libc::c_ulong) -> io::Result<i32> {
    let by_length = [
        load(argument(3) + 4),
        when(libc::BPF_JGT, 0, std::slice::from_ref(&if_large)),
        load(argument(3)),
        when(libc::BPF_JGT, UNCHECKED_BYTES, &[if_large]),
        ret(libc::SECCOMP_RET_ALLOW),
    ];
    let mut code = [
        load(ARCHITECTURE),
        rules(&ABIS[0], &by_length.concat()),
        rules(&ABIS[1], &fail(EOPNOTSUPP)),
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
/// under another one this returns `None`, and a large `fallocate` fails as unsupported.
pub fn confine() -> io::Result<Option<Listener>> {
    let listen = || {
        let ask = ret(libc::SECCOMP_RET_USER_NOTIF);
        install(ask, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER)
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
            install(fail(EOPNOTSUPP), 0).map(|_| None)
        }
        Err(error) => Err(error),
    }
}

/// The listener is readable while a call waits, and hangs up once no task has the filter.
pub struct Listener(pub OwnedFd);

/// An `fallocate` call that is waiting for its verdict.
pub struct Allocation {
    id: u64,
    pub task: u32,
    pub descriptor: u64,
    pub offset: u64,
    pub length: u64,
}

impl Allocation {
    pub fn repeats(&self, earlier: &Self) -> bool {
        let arguments = |call: &Self| (call.task, call.descriptor, call.offset, call.length);
        arguments(self) == arguments(earlier)
    }
}

impl Listener {
    /// Fails if the caller was interrupted or killed meanwhile.
    pub fn receive(&self) -> io::Result<Allocation> {
        // SAFETY: the struct holds only integers.
        let mut call: libc::seccomp_notif = unsafe { mem::zeroed() };
        let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
        // SAFETY: this request fills a `seccomp_notif`.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut call) })?;
        let [descriptor, _mode, offset, length, ..] = call.data.args;
        Ok(Allocation {
            id: call.id,
            task: call.pid,
            descriptor: descriptor & 0xffff_ffff,
            offset,
            length,
        })
    }

    /// Lets the call proceed, or fails it with an errno. Returns whether it was still waiting.
    pub fn answer(&self, call: &Allocation, verdict: Result<(), i32>) -> bool {
        const CONTINUE: u32 = 1;
        let mut answer = libc::seccomp_notif_resp {
            id: call.id,
            val: 0,
            error: verdict.err().map_or(0, |errno| -errno),
            flags: verdict.map_or(0, |()| CONTINUE),
        };
        let request = libc::SECCOMP_IOCTL_NOTIF_SEND;
        // SAFETY: this request reads a `seccomp_notif_resp`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut answer) == 0 }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
