//! Hook: `writeback_dirty_folio`. Counts the bytes that each cgroup dirties, by whatever call
//! or mapping, and records who owns them for `block_io`.

use awc_common::{AccountKey, Field};
use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};

use crate::kernel::{BtfPointer, field};
use crate::owners::Page;
use crate::tasks::Task;
use crate::{accounts, devices, files, wake};

#[btf_tracepoint(function = "writeback_dirty_folio")]
fn awc_dirty(ctx: BtfTracePointContext) -> u32 {
    dirtied(BtfPointer(ctx.arg(0)), BtfPointer(ctx.arg(1)));
    0
}

#[inline(always)]
fn dirtied(folio: BtfPointer, mapping: BtfPointer) -> Option<()> {
    if mapping.0 == 0 {
        return None;
    }
    let inode = mapping.follow(Field::MappingHost);
    let superblock = inode.follow(Field::InodeSuperblock);
    let volume = devices::volume(superblock.get(Field::SuperblockDevice))?;

    let page = Page {
        mapping: mapping.address(),
        index: folio.get(Field::FolioIndex),
        volume,
    };
    let identity = inode.get::<u32>(Field::InodeGeneration)
        ^ (inode.get::<u64>(Field::InodeNumber) as u32).wrapping_mul(0x9e37_79b9);
    let task = Task::current();
    // The flusher and the journal dirty again the pages that they cannot write yet.
    if task.is_background_kthread() && page.has_owner(identity) {
        return None;
    }
    let cgroup = task.charged_cgroup();
    page.set_owner(cgroup, identity);
    task.note_volume(volume);

    let is_large = folio.get::<u64>(Field::FolioFlags) & u64::from(field(Field::FolioHeadMask));
    let pages: u32 = match is_large {
        0 => 1,
        _ => folio.get(Field::FolioPages),
    };
    let bytes = u64::from(pages) * u64::from(field(Field::PageSize));
    wake::spend(volume, bytes);

    let key = AccountKey::new(cgroup, volume);
    let account = accounts::counters(accounts::open(key))?;
    // A write raises the file's size only after it has dirtied its pages. A file that may have
    // holes counts as growing, and so does every XFS file, as XFS keeps no sector count here.
    let size: u64 = inode.get(Field::InodeSize);
    let last_page = (page.index + u64::from(pages) - 1) * u64::from(field(Field::PageSize));
    if last_page < size && inode.get::<u64>(Field::InodeSectors) << 9 >= size {
        account.rewritten += bytes;
    }
    let steps = files::add_in_steps(&mut account.dirtied, bytes);
    if steps != 0 {
        files::add_written_bytes(key, inode.address(), steps);
    }
    Some(())
}
