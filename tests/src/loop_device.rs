//! Loop devices that the kernel detaches at their last close, however the test ends.

use crate::{Sandbox, run, tool};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const SECTOR_BYTES: u64 = 512;

/// A loop device, attached for as long as this or a mount holds it.
pub struct LoopDevice {
    path: PathBuf,
    _open: File,
}

/// Completed I/O, from `/sys/block/*/stat`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockStat {
    /// Read requests.
    pub reads: u64,
    /// Bytes read.
    pub read_bytes: u64,
    /// Write requests.
    pub writes: u64,
    /// Bytes written.
    pub written_bytes: u64,
    /// Requests issued and not yet completed.
    pub in_flight: u64,
}

impl LoopDevice {
    /// A blank device of `bytes`, kept in the sandbox's memory.
    pub fn new(sandbox: &Sandbox, bytes: u64) -> Self {
        let image = sandbox.new_path("image");
        File::create(&image).unwrap().set_len(bytes).unwrap();
        let device = Self::attach(&image, &[]);
        fs::remove_file(image).unwrap();
        device
    }

    pub(crate) fn attach(image: &Path, options: &[&str]) -> Self {
        let mut losetup = tool("losetup");
        losetup.args(["--find", "--show", "--partscan"]);
        let path = PathBuf::from(run(losetup.args(options).arg(image)).trim());
        let open = File::open(&path).unwrap();
        // Detaching a device that is open only marks it to be cleared at its last close.
        run(tool("losetup").arg("--detach").arg(&path));
        Self { path, _open: open }
    }

    /// Its node, such as `/dev/loop3`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its name, such as `loop3`.
    pub fn name(&self) -> &str {
        self.path.file_name().unwrap().to_str().unwrap()
    }

    /// Its number as `io.stat` spells it, such as `7:3`.
    pub fn number(&self) -> String {
        self.sysfs("dev").trim().to_owned()
    }

    /// Its counters. They survive from earlier uses of the device, so compare two readings.
    pub fn stat(&self) -> BlockStat {
        let text = self.sysfs("stat");
        let fields: Vec<u64> = text
            .split_whitespace()
            .map(|n| n.parse().unwrap())
            .collect();
        BlockStat {
            reads: fields[0],
            read_bytes: fields[2] * SECTOR_BYTES,
            writes: fields[4],
            written_bytes: fields[6] * SECTOR_BYTES,
            in_flight: fields[8],
        }
    }

    fn sysfs(&self, file: &str) -> String {
        fs::read_to_string(format!("/sys/block/{}/{file}", self.name())).unwrap()
    }
}
