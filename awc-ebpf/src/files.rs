//! The files being written, with their paths.
//!
//! A path is read from the dentries during the write. So it is known even if the file is then
//! closed or deleted, and the daemon never has to touch a filesystem that may be hung.

use awc_common::{AccountKey, Field, FileKey, HOT_FILE_STEP, NAME_BYTES, PATH_BYTES, WrittenFile};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;

use crate::atomic;
use crate::kernel::{Address, field, value};

const MAX_DEPTH: usize = 32;

/// The daemon empties this map at each sample. Until then, a flood of small files evicts other
/// small files, and not a file that is written all the time.
#[map]
static FILES: LruHashMap<FileKey, WrittenFile> = LruHashMap::with_max_entries(2048, 0);

// SAFETY: the struct holds only integers.
static EMPTY: WrittenFile = unsafe { core::mem::zeroed() };

/// Adds `bytes` to `counter`, and returns the size of the [`HOT_FILE_STEP`]s that this completed.
#[inline(always)]
pub fn add_in_steps(counter: &mut u64, bytes: u64) -> u64 {
    let partial = *counter % HOT_FILE_STEP + bytes;
    *counter += bytes;
    partial - partial % HOT_FILE_STEP
}

#[inline(always)]
pub fn add_written_bytes(account: AccountKey, inode: Address, bytes: u64) {
    let key = FileKey {
        account,
        inode: inode.get(Field::InodeNumber),
    };
    if let Some(file) = value(FILES.get_ptr_mut(&key)) {
        atomic::add(&mut file.bytes, bytes);
        return;
    }
    // If another CPU has won the race, the entry exists anyway. The lookup covers other failures.
    let _ = FILES.insert(&key, &EMPTY, BPF_NOEXIST.into());
    if let Some(file) = value(FILES.get_ptr_mut(&key)) {
        file.address = inode.0;
        file.generation = inode.get(Field::InodeGeneration);
        file.pid = (bpf_get_current_pid_tgid() >> 32) as u32;
        record_path(file, inode);
        // This comes last, because the daemon ignores an entry whose `bytes` is zero.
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
        // Reading the length back from the map keeps the verifier from tracking it across turns.
        // SAFETY: the pointer comes from a reference, so it is valid.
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
