//! The space that XFS has preallocated by itself beyond the ends of growing files. XFS takes it back
//! before it fails a write, so the daemon counts it as free.

use awc_common::{MAX_PREALLOCATED_FILES, Preallocated};
use aya_ebpf::{macros::map, maps::HashMap};

use crate::file_space::FileSpace;
use crate::kernel::{Address, value};
use crate::tasks::Task;

/// Less than this is not worth an entry.
const LEAST_BYTES: u64 = 1 << 20;

/// The key is the address of the file's inode. A file that finds no room counts as used space.
#[map]
static PREALLOCATED: HashMap<u64, Preallocated> =
    HashMap::with_max_entries(MAX_PREALLOCATED_FILES, 0);

#[inline(always)]
pub fn note(file: &FileSpace) {
    let (key, bytes) = (file.inode.0, file.speculative_bytes);
    match (value(PREALLOCATED.get_ptr_mut(key)), bytes >= LEAST_BYTES) {
        (Some(known), true) => known.bytes = bytes,
        (Some(_), false) => forget(file.inode),
        // A kernel thread still works on a file's blocks after the inode's entry has been removed.
        (None, true) if !Task::current().is_background_kthread() => {
            let volume = file.volume.into();
            // This fails only if the map is full.
            let _ = PREALLOCATED.insert(key, Preallocated { volume, bytes }, 0);
        }
        (None, _) => {}
    }
}

/// Call when an inode leaves memory.
#[inline(always)]
pub fn forget(inode: Address) {
    if PREALLOCATED.get_ptr(inode.0).is_some() {
        // This fails only if another CPU has just removed the entry.
        let _ = PREALLOCATED.remove(inode.0);
    }
}
