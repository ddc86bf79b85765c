//! The files being written, with their paths.
//!
//! The path is taken from the dentries while the write happens. That finds it for a file that
//! is then closed or deleted, and the daemon never has to touch a filesystem that may be hung.

use awc_common::{AccountKey, Field, FileKey, HOT_FILE_STEP, NAME_BYTES, PATH_BYTES, WrittenFile};
use aya_ebpf::{
    bindings::BPF_NOEXIST, helpers::bpf_get_current_pid_tgid, macros::map, maps::LruHashMap,
};

use crate::{
    atomic,
    kernel::{Address, field, value},
};

const MAX_DEPTH: usize = 32;

/// Emptied by the daemon at each sample. In between, a flood of small files pushes out other
/// small files, not the one that is written all the time.
#[map]
static FILES: LruHashMap<FileKey, WrittenFile> = LruHashMap::with_max_entries(2048, 0);

// SAFETY: it is integers.
static EMPTY: WrittenFile = unsafe { core::mem::zeroed() };

/// Adds `bytes` to `counter`, and returns the whole steps that this completed, in bytes.
#[inline(always)]
pub fn advance(counter: &mut u64, bytes: u64) -> u64 {
    let partial = *counter % HOT_FILE_STEP + bytes;
    *counter += bytes;
    partial - partial % HOT_FILE_STEP
}

#[inline(always)]
pub fn credit(account: AccountKey, inode: Address, bytes: u64) {
    let key = FileKey {
        account,
        inode: inode.get(Field::InodeNumber),
    };
    if let Some(file) = value(FILES.get_ptr_mut(&key)) {
        atomic::add(&mut file.bytes, bytes);
        return;
    }
    // Losing a race to another CPU leaves an entry all the same.
    let _ = FILES.insert(&key, &EMPTY, BPF_NOEXIST.into());
    if let Some(file) = value(FILES.get_ptr_mut(&key)) {
        file.address = inode.0;
        file.generation = inode.get(Field::InodeGeneration);
        file.pid = (bpf_get_current_pid_tgid() >> 32) as u32;
        record_path(file, inode);
        // Last, because the daemon leaves an entry alone while this is zero.
        atomic::add(&mut file.bytes, bytes);
    }
}

#[inline(always)]
fn record_path(file: &mut WrittenFile, inode: Address) {
    let alias: u64 = inode.get(Field::InodeAliases);
    if alias == 0 {
        return;
    }
    let mut dentry = Address(alias - u64::from(field(Field::DentryAlias)));
    for _ in 0..MAX_DEPTH {
        let parent = dentry.follow(Field::DentryParent);
        if parent == dentry {
            file.path_complete = 1;
            return;
        }
        // Read back from the map, so that the verifier tracks no range from turn to turn.
        // SAFETY: a reference is valid.
        let start = unsafe { core::ptr::read_volatile(&file.path_len) } as usize;
        if start >= PATH_BYTES {
            return;
        }
        let name = dentry.follow(Field::DentryName);
        let len = name.copy_string(&mut file.path[start..start + NAME_BYTES]);
        file.path_len = (start + len) as u32;
        dentry = parent;
    }
}
