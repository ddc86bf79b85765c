//! What the kernel says about this host, as raw text. Nothing here judges it.

use std::{
    fs::{self, File},
    io,
};

pub(super) const BTF: &str = "/sys/kernel/btf/vmlinux";
pub(super) const PSI: &str = "/proc/pressure/io";

pub(super) struct Host {
    pub release: io::Result<String>,
    pub btf: io::Result<()>,
    pub process_status: io::Result<String>,
    /// Absent where the kernel has no user namespaces.
    pub uid_map: Option<String>,
    pub mounts: io::Result<String>,
    pub psi: io::Result<()>,
}

impl Host {
    pub(super) fn read() -> Self {
        Self {
            release: text("/proc/sys/kernel/osrelease"),
            btf: File::open(BTF).map(drop),
            process_status: text("/proc/self/status"),
            uid_map: text("/proc/self/uid_map").ok(),
            mounts: text("/proc/self/mounts"),
            // With `psi=0` the file may exist and fail only when read.
            psi: text(PSI).map(drop),
        }
    }
}

/// Anyone can put bytes that are not UTF-8 into a mount point's name.
fn text(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}
