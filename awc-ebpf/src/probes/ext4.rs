//! Hooks in ext4. They count inodes, every change in a file's space, and space that is allocated at
//! once, as by `fallocate` and direct writes.
//!
//! A filesystem may be a module that loads after the daemon, so its hooks are raw tracepoints.

use awc_common::{Field, Filesystem};
use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};

use crate::file_space::{FileSpace, volume_of};
use crate::{accounts, growth, kernel::Address};

const EXT4_MB_DELALLOC_RESERVED: u32 = 0x400;

#[raw_tracepoint(tracepoint = "ext4_allocate_blocks")]
fn awc_ext4_alloc(ctx: RawTracePointContext) -> u32 {
    let request = Address(ctx.arg(0));
    let succeeded = ctx.arg::<u64>(1) != 0;
    let flags: u32 = request.get_in_module(Field::Ext4RequestFlags);
    // Space for dirty pages was counted when they were dirtied.
    if succeeded && flags & EXT4_MB_DELALLOC_RESERVED == 0 {
        let inode = Address(request.get_in_module(Field::Ext4RequestInode));
        let blocks: u32 = request.get_in_module(Field::Ext4RequestBlocks);
        accounts::add_allocated(inode.follow(Field::InodeSuperblock), blocks.into());
    }
    0
}

/// ext4 marks an inode dirty after it changes the inode's blocks, and also before a write, a
/// truncation or a deletion, for the new times.
#[raw_tracepoint(tracepoint = "ext4_mark_inode_dirty")]
fn awc_ext4_change(ctx: RawTracePointContext) -> u32 {
    let inode = Address(ctx.arg(0));
    if let Some(volume) = volume_of(inode, Filesystem::Ext4) {
        growth::charge(&FileSpace::of_ext4(inode, volume), 0);
    }
    0
}

#[raw_tracepoint(tracepoint = "ext4_allocate_inode")]
fn awc_ext4_inode(ctx: RawTracePointContext) -> u32 {
    if let Some(volume) = volume_of(Address(ctx.arg(0)), Filesystem::Ext4) {
        growth::create(volume, 0);
    }
    0
}

#[raw_tracepoint(tracepoint = "ext4_free_inode")]
fn awc_ext4_delete(ctx: RawTracePointContext) -> u32 {
    let inode = Address(ctx.arg(0));
    if let Some(volume) = volume_of(inode, Filesystem::Ext4) {
        growth::delete(&FileSpace::of_ext4(inode, volume), 0);
    }
    0
}
