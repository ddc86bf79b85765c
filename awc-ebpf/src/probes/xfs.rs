//! Hooks in XFS. They count inodes, every change in a file's space, and space that is allocated at
//! once, as by `fallocate` and direct writes.

use awc_common::{Field, Filesystem};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};

use crate::file_space::{FileSpace, is_unlinked, volume_of};
use crate::{accounts, devices, growth, kernel::Address, preallocation};

const XFS_ILOCK_EXCL: u32 = 1 << 2;
/// The size of an inode on disk, unless mkfs was told otherwise.
const INODE_BYTES: u64 = 512;

#[raw_tracepoint(tracepoint = "xfs_trans_commit")]
fn awc_xfs_alloc(ctx: RawTracePointContext) -> u32 {
    let transaction = Address(ctx.arg(0));
    // This leaves out the blocks that delayed allocation had reserved: XFS counts those apart.
    let blocks: i64 = transaction.get_in_module(Field::XfsTransactionFreeDelta);
    let inodes: i64 = transaction.get_in_module(Field::XfsTransactionFreeInodesDelta);
    // Inodes are allocated one at a time. A larger drop means that XFS gave back a free chunk.
    if blocks >= 0 && inodes != -1 {
        return 0;
    }
    let mount = Address(transaction.get_in_module(Field::XfsTransactionMount));
    let superblock = Address(mount.get_in_module(Field::XfsMountSuperblock));
    if blocks < 0 {
        accounts::add_allocated(superblock, blocks.unsigned_abs());
    }
    if inodes == -1
        && let Some(volume) = devices::volume(superblock.get(Field::SuperblockDevice))
    {
        growth::create(volume, INODE_BYTES);
    }
    0
}

/// XFS changes an inode's blocks only while it holds the inode's lock exclusively. It also takes
/// that lock before a write or a deletion, for the new times.
#[raw_tracepoint(tracepoint = "xfs_iunlock")]
fn awc_xfs_change(ctx: RawTracePointContext) -> u32 {
    if ctx.arg::<u32>(1) & XFS_ILOCK_EXCL != 0 {
        with_file(&ctx, |file| {
            preallocation::note(file);
            growth::charge(file, 0);
        });
    }
    0
}

/// Runs before a truncation.
#[raw_tracepoint(tracepoint = "xfs_setattr")]
fn awc_xfs_setattr(ctx: RawTracePointContext) -> u32 {
    with_file(&ctx, growth::track);
    0
}

/// Runs before `fallocate` allocates anything. With `lazytime`, nothing else would.
#[raw_tracepoint(tracepoint = "xfs_alloc_file_space")]
fn awc_xfs_reserve(ctx: RawTracePointContext) -> u32 {
    with_file(&ctx, growth::track);
    0
}

/// Runs in the task that let go of the file, before a kernel thread frees its blocks.
#[raw_tracepoint(tracepoint = "xfs_destroy_inode")]
fn awc_xfs_delete(ctx: RawTracePointContext) -> u32 {
    let inode = Address(ctx.arg(0)).member(Field::XfsVfsInode);
    preallocation::forget(inode);
    if is_unlinked(inode) {
        with_file(&ctx, |file| _ = growth::delete(file, INODE_BYTES));
    }
    0
}

#[inline(always)]
fn with_file(ctx: &RawTracePointContext, work: impl FnOnce(&FileSpace)) {
    let inode = Address(ctx.arg(0)).member(Field::XfsVfsInode);
    if let Some(volume) = volume_of(inode, Filesystem::Xfs) {
        work(&FileSpace::of_xfs(inode, volume, 0));
    }
}
