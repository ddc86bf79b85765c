//! Hooks in btrfs. They count inodes, and every change in a file's space.

use awc_common::{Field, Filesystem};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};

use crate::file_space::{FileSpace, has_direct_io, is_unlinked, volume_of};
use crate::growth;
use crate::kernel::{Address, module_field};

/// About what an inode and its directory entry take, in the two copies of the metadata.
const INODE_BYTES: u64 = 1024;

/// btrfs locks a range of a file while it changes the range's extents, and unlocking clears a bit.
#[raw_tracepoint(tracepoint = "btrfs_clear_extent_bit")]
fn awc_btrfs_change(ctx: RawTracePointContext) -> u32 {
    let tree = Address(ctx.arg(0));
    let kind: u8 = tree.get_in_module(Field::BtrfsTreeKind);
    if kind < 32 && 1 << kind == module_field(Field::BtrfsFileTreeMask) {
        let inode = (tree.container(Field::BtrfsFileTree)).member(Field::BtrfsVfsInode);
        if let Some(volume) = volume_of(inode, Filesystem::Btrfs) {
            growth::charge(&FileSpace::of_btrfs(inode, volume), 0);
        }
    }
    0
}

/// Runs when a write starts on its way to the disk. A direct write dirtied no page before that.
#[raw_tracepoint(tracepoint = "btrfs_ordered_extent_add")]
fn awc_btrfs_write(ctx: RawTracePointContext) -> u32 {
    let inode = Address(ctx.arg(0)).member(Field::BtrfsVfsInode);
    if has_direct_io(inode)
        && let Some(volume) = volume_of(inode, Filesystem::Btrfs)
    {
        let mut file = FileSpace::of_btrfs(inode, volume);
        file.is_extended_by_task = true;
        let bytes = Address(ctx.arg(1)).get_in_module(Field::BtrfsOrderedBytes);
        growth::charge(&file, bytes);
    }
    0
}

/// Runs before `fallocate` or a direct write allocates anything.
#[raw_tracepoint(tracepoint = "btrfs_get_extent")]
fn awc_btrfs_map(ctx: RawTracePointContext) -> u32 {
    track(Address(ctx.arg(1)).member(Field::BtrfsVfsInode), false);
    0
}

/// Runs before a truncation removes an extent.
#[raw_tracepoint(tracepoint = "btrfs_truncate_show_fi_regular")]
fn awc_btrfs_trunc(ctx: RawTracePointContext) -> u32 {
    track(Address(ctx.arg(0)).member(Field::BtrfsVfsInode), false);
    0
}

#[raw_tracepoint(tracepoint = "btrfs_inode_new")]
fn awc_btrfs_inode(ctx: RawTracePointContext) -> u32 {
    if let Some(volume) = track(Address(ctx.arg(0)), true) {
        growth::create(volume, INODE_BYTES);
    }
    0
}

#[raw_tracepoint(tracepoint = "btrfs_inode_evict")]
fn awc_btrfs_delete(ctx: RawTracePointContext) -> u32 {
    let inode = Address(ctx.arg(0));
    if is_unlinked(inode)
        && let Some(volume) = volume_of(inode, Filesystem::Btrfs)
    {
        growth::delete(&FileSpace::of_btrfs(inode, volume), INODE_BYTES);
    }
    0
}

/// Tracks a file that is new or open for writing, and returns its volume.
#[inline(always)]
fn track(inode: Address, is_new: bool) -> Option<u16> {
    if !is_new && inode.get::<i32>(Field::InodeWriters) <= 0 {
        return None;
    }
    let volume = volume_of(inode, Filesystem::Btrfs)?;
    growth::track(&FileSpace::of_btrfs(inode, volume));
    Some(volume)
}
