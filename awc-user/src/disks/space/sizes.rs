//! What each file adds to its directory's totals: its blocks once, however many names it has, and its
//! growth in the period.

use std::{
    collections::HashMap,
    ffi::CStr,
    os::unix::ffi::OsStrExt,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use rustix::fs::{FileType, Statx, StatxFlags, StatxTimestamp};

use super::tree::Totals;
use crate::disks::observe::GrownFile;

/// With this many runs of 64 inode numbers, a hash table is full at 9 MiB.
const MAX_LINKED_RUNS: usize = 7 << 16;

pub(super) struct Sizes {
    /// The start of the period, as the time since 1970.
    since: Duration,
    /// The growth that the probes measured, by inode number.
    grown: HashMap<u64, Vec<GrownFile>>,
    /// Whether each subvolume numbers its own inodes, so that a number alone identifies no file.
    has_subvolumes: bool,
    linked: Mutex<Linked>,
}

/// The files with several names that have been counted: for each device, a bit for each inode.
#[derive(Default)]
struct Linked {
    devices: HashMap<(u32, u32), HashMap<u64, u64>>,
    runs: usize,
}

impl Sizes {
    pub(super) fn new(period: Duration, files: Vec<GrownFile>, has_subvolumes: bool) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut grown = HashMap::<_, Vec<_>>::new();
        for file in files {
            grown.entry(file.inode).or_default().push(file);
        }
        Self {
            since: now.saturating_sub(period),
            grown,
            has_subvolumes,
            linked: Mutex::default(),
        }
    }

    /// Returns `None` if there is no room to remember that the file has been counted.
    pub(super) fn of(&self, name: &CStr, file: &Statx) -> Option<Totals> {
        let is_directory = FileType::from_raw_mode(file.stx_mode.into()).is_dir();
        if file.stx_nlink > 1 && !is_directory && !self.linked.lock().insert(file)? {
            return Some(Totals::default());
        }
        let bytes = file.stx_blocks.saturating_mul(512);
        let has_birth_time = file.stx_mask & StatxFlags::BTIME.bits() != 0;
        Some(Totals(
            if has_birth_time && self.is_recent(file.stx_btime) {
                [bytes, 1, bytes, 1]
            } else if self.is_recent(file.stx_ctime) {
                [bytes, 1, self.measured_growth(name, file).min(bytes), 0]
            } else {
                [bytes, 1, 0, 0]
            },
        ))
    }

    fn is_recent(&self, time: StatxTimestamp) -> bool {
        u64::try_from(time.tv_sec)
            .is_ok_and(|seconds| Duration::new(seconds, time.tv_nsec) >= self.since)
    }

    fn measured_growth(&self, name: &CStr, file: &Statx) -> u64 {
        let has_name = |grown: &&GrownFile| {
            let last = grown.path.as_ref().and_then(|path| path.file_name());
            !self.has_subvolumes || last.is_some_and(|last| last.as_bytes() == name.to_bytes())
        };
        let by_tenant = self.grown.get(&file.stx_ino).into_iter().flatten();
        let net: i64 = by_tenant.filter(has_name).map(|grown| grown.bytes).sum();
        net.try_into().unwrap_or(0)
    }
}

impl Linked {
    /// Whether the file is new, or `None` if there is no room for it.
    fn insert(&mut self, file: &Statx) -> Option<bool> {
        let device = (file.stx_dev_major, file.stx_dev_minor);
        let (run, bit) = (file.stx_ino / 64, 1 << (file.stx_ino % 64));
        let runs = self.devices.entry(device).or_default();
        if let Some(bits) = runs.get_mut(&run) {
            return Some(std::mem::replace(bits, *bits | bit) & bit == 0);
        }
        (self.runs < MAX_LINKED_RUNS).then(|| {
            self.runs += 1;
            runs.insert(run, bit).is_none()
        })
    }
}
