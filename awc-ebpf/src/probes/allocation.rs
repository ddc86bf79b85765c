//! Hooks: `ext4_allocate_blocks`, `xfs_trans_commit`. Counts space that is taken at once, as by
//! `fallocate` and direct writes. Space for dirty pages was counted when they were dirtied.
//!
//! Either filesystem may be a module that loads after the daemon, so these are raw tracepoints
//! and their offsets come from a map that can be filled in late.

use awc_common::{AccountKey, Field};
use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::Array,
    programs::RawTracePointContext,
};

use crate::{accounts, atomic, devices, kernel::Address, tasks::Task, wake};

const EXT4_MB_DELALLOC_RESERVED: u32 = 0x400;

#[map]
static MODULE_FIELDS: Array<u32> = Array::with_max_entries(Field::COUNT as u32, 0);

#[inline(always)]
fn member<T: Default>(of: Address, field: Field) -> T {
    (MODULE_FIELDS.get(field as u32)).map_or_else(T::default, |&offset| of.at(offset))
}

#[raw_tracepoint(tracepoint = "ext4_allocate_blocks")]
fn awc_ext4_alloc(ctx: RawTracePointContext) -> u32 {
    let request = Address(ctx.arg(0));
    let succeeded = ctx.arg::<u64>(1) != 0;
    let flags: u32 = member(request, Field::Ext4RequestFlags);
    if succeeded && flags & EXT4_MB_DELALLOC_RESERVED == 0 {
        let inode = Address(member(request, Field::Ext4RequestInode));
        let blocks: u32 = member(request, Field::Ext4RequestBlocks);
        allocated(inode.follow(Field::InodeSuperblock), blocks.into());
    }
    0
}

#[raw_tracepoint(tracepoint = "xfs_trans_commit")]
fn awc_xfs_alloc(ctx: RawTracePointContext) -> u32 {
    let transaction = Address(ctx.arg(0));
    // Blocks that delayed allocation had reserved go to another member.
    let delta: i64 = member(transaction, Field::XfsTransactionFreeDelta);
    if delta < 0 {
        let mount = Address(member(transaction, Field::XfsTransactionMount));
        let superblock = Address(member(mount, Field::XfsMountSuperblock));
        allocated(superblock, delta.unsigned_abs());
    }
    0
}

#[inline(always)]
fn allocated(superblock: Address, blocks: u64) -> Option<()> {
    let volume = devices::volume(superblock.get(Field::SuperblockDevice))?;
    let bytes = blocks << superblock.get::<u8>(Field::SuperblockBlockBits);
    wake::spend(volume, bytes);
    let key = AccountKey::new(Task::current().payer(), volume);
    atomic::add(
        &mut accounts::counters(accounts::open(key))?.allocated,
        bytes,
    );
    Some(())
}
