//! Hooks: ext4's allocations and frees, and `xfs_trans_commit`. Counts new inodes, and space that
//! is allocated at once, as by `fallocate` and direct writes. Space for dirty pages was counted
//! when they were dirtied. Freed space is counted only on ext4, as XFS frees in the background.
//!
//! Either filesystem may be a module that loads after the daemon, so these are raw tracepoints
//! and their offsets come from a map that can be filled in late.

use awc_common::{Account, AccountKey, Field, INODE_COST};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;

use crate::{accounts, atomic, devices, kernel::Address, tasks::Task, wake};

const EXT4_MB_DELALLOC_RESERVED: u32 = 0x400;

#[map]
static MODULE_FIELDS: Array<u32> = Array::with_max_entries(Field::COUNT as u32, 0);

#[inline(always)]
fn read_member<T: Default>(of: Address, field: Field) -> T {
    (MODULE_FIELDS.get(field as u32)).map_or_else(T::default, |&offset| of.at(offset))
}

#[raw_tracepoint(tracepoint = "ext4_allocate_blocks")]
fn awc_ext4_alloc(ctx: RawTracePointContext) -> u32 {
    let request = Address(ctx.arg(0));
    let succeeded = ctx.arg::<u64>(1) != 0;
    let flags: u32 = read_member(request, Field::Ext4RequestFlags);
    if succeeded && flags & EXT4_MB_DELALLOC_RESERVED == 0 {
        let inode = Address(read_member(request, Field::Ext4RequestInode));
        let blocks: u32 = read_member(request, Field::Ext4RequestBlocks);
        allocated(inode.follow(Field::InodeSuperblock), blocks.into());
    }
    0
}

#[raw_tracepoint(tracepoint = "ext4_allocate_inode")]
fn awc_ext4_inode(ctx: RawTracePointContext) -> u32 {
    created(Address(ctx.arg(0)).follow(Field::InodeSuperblock));
    0
}

#[raw_tracepoint(tracepoint = "ext4_free_blocks")]
fn awc_ext4_free(ctx: RawTracePointContext) -> u32 {
    released(Address(ctx.arg(0)), ctx.arg(2));
    0
}

/// Runs when dirty pages are dropped before they have been given blocks.
#[raw_tracepoint(tracepoint = "ext4_da_release_space")]
fn awc_ext4_drop(ctx: RawTracePointContext) -> u32 {
    released(Address(ctx.arg(0)), ctx.arg::<u32>(1).into());
    0
}

#[raw_tracepoint(tracepoint = "ext4_free_inode")]
fn awc_ext4_delete(ctx: RawTracePointContext) -> u32 {
    if let Some(account) = spend(Address(ctx.arg(0)).follow(Field::InodeSuperblock), 0) {
        atomic::add(&mut account.inodes_deleted, 1);
    }
    0
}

#[raw_tracepoint(tracepoint = "xfs_trans_commit")]
fn awc_xfs_alloc(ctx: RawTracePointContext) -> u32 {
    let transaction = Address(ctx.arg(0));
    // This leaves out the blocks that delayed allocation had reserved: XFS counts those apart.
    let blocks: i64 = read_member(transaction, Field::XfsTransactionFreeDelta);
    let inodes: i64 = read_member(transaction, Field::XfsTransactionFreeInodesDelta);
    // Inodes are allocated one at a time. A larger drop means that XFS gave back a free chunk.
    if blocks >= 0 && inodes != -1 {
        return 0;
    }
    let mount = Address(read_member(transaction, Field::XfsTransactionMount));
    let superblock = Address(read_member(mount, Field::XfsMountSuperblock));
    if blocks < 0 {
        allocated(superblock, blocks.unsigned_abs());
    }
    if inodes == -1 {
        created(superblock);
    }
    0
}

#[inline(always)]
fn allocated(superblock: Address, blocks: u64) -> Option<()> {
    let bytes = blocks << superblock.get::<u8>(Field::SuperblockBlockBits);
    atomic::add(&mut spend(superblock, bytes)?.allocated, bytes);
    Some(())
}

#[inline(always)]
fn released(inode: Address, blocks: u64) -> Option<()> {
    let superblock = inode.follow(Field::InodeSuperblock);
    let bytes = blocks << superblock.get::<u8>(Field::SuperblockBlockBits);
    atomic::add(&mut spend(superblock, 0)?.released, bytes);
    Some(())
}

#[inline(always)]
fn created(superblock: Address) -> Option<()> {
    atomic::add(&mut spend(superblock, INODE_COST)?.inodes_created, 1);
    Some(())
}

/// Spends `bytes` of the volume's budget, and returns the running task's account on that volume.
#[inline(always)]
fn spend(superblock: Address, bytes: u64) -> Option<&'static mut Account> {
    let volume = devices::volume(superblock.get(Field::SuperblockDevice))?;
    wake::spend(volume, bytes);
    let key = AccountKey::new(Task::current().charged_cgroup(), volume);
    accounts::counters(accounts::open(key))
}
