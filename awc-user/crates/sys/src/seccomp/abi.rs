//! The numbers of the filtered system calls, for native programs and for 32-bit ones.

pub(super) struct Abi {
    /// An `AUDIT_ARCH_*` value.
    pub architecture: u32,
    pub write: u32,
    pub pwrite64: u32,
    /// The `sendfile` whose offset has 64 bits.
    pub sendfile: u32,
    pub copy_file_range: u32,
    pub fallocate: u32,
    pub ioctl: u32,
}

/// The `sendfile` whose offset has 32 bits, on both 32-bit architectures.
pub(super) const COMPAT_SENDFILE_32: u32 = 187;

#[cfg(target_arch = "x86_64")]
mod numbers {
    use super::Abi;

    pub(in crate::seccomp) const NATIVE: Abi = Abi {
        architecture: 0xc000_003e,
        write: 1,
        pwrite64: 18,
        sendfile: 40,
        copy_file_range: 326,
        fallocate: 285,
        ioctl: 16,
    };
    pub(in crate::seccomp) const COMPAT: Abi = Abi {
        architecture: 0x4000_0003,
        write: 4,
        pwrite64: 181,
        sendfile: 239,
        copy_file_range: 377,
        fallocate: 324,
        ioctl: 54,
    };
    /// The argument with the low half of a 32-bit `pwrite64`'s offset. The high half follows it.
    pub(in crate::seccomp) const COMPAT_PWRITE_OFFSET: usize = 3;
}

#[cfg(target_arch = "aarch64")]
mod numbers {
    use super::Abi;

    pub(in crate::seccomp) const NATIVE: Abi = Abi {
        architecture: 0xc000_00b7,
        write: 64,
        pwrite64: 68,
        sendfile: 71,
        copy_file_range: 285,
        fallocate: 47,
        ioctl: 29,
    };
    pub(in crate::seccomp) const COMPAT: Abi = Abi {
        architecture: 0x4000_0028,
        write: 4,
        pwrite64: 181,
        sendfile: 239,
        copy_file_range: 391,
        fallocate: 352,
        ioctl: 54,
    };
    /// The argument with the low half of a 32-bit `pwrite64`'s offset. The high half follows it.
    pub(in crate::seccomp) const COMPAT_PWRITE_OFFSET: usize = 4;
}

pub(super) use numbers::{COMPAT, COMPAT_PWRITE_OFFSET, NATIVE};
