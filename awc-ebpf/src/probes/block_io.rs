//! Hook: `block_bio_queue`. Charges the bytes and operations that enter a volume's device to the
//! cgroup that caused them, and records each bio's account for `block_latency`.

use awc_common::{
    Account, AccountKey, Field, Filesystem, NO_ACCOUNT, NO_VOLUME, Op, SYSTEM_CGROUP, Tally,
};
use aya_ebpf::helpers::generated::bpf_loop;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::BtfTracePointContext;

use crate::file_space::{self, FileSpace};
use crate::kernel::{Address, BtfPointer, field, value};
use crate::owners::{Page, REGION_PAGES};
use crate::tasks::Task;
use crate::{accounts, devices, files, growth, pending, wake};

const REQ_OP_WRITE: u32 = 1;
const SLOTS: u32 = 16384;

/// The account of each queued bio. An entry is the address of the bio's vector, which the parts of
/// a split bio share, shifted to make room for an account number. Entries are never deleted,
/// because the next bio to use an address passes through this probe first.
#[map]
static SUBMITTERS: Array<u64> = Array::with_max_entries(SLOTS, 0);

/// The account that `bio` was queued for, unless another bio has taken its slot.
#[inline(always)]
pub fn account_of(bio: BtfPointer) -> u16 {
    let vectors = bio.follow(Field::BioVectors).address();
    // Flushes and discards have no vector.
    if vectors.0 == 0 {
        return NO_ACCOUNT;
    }
    match SUBMITTERS.get(vectors.slot(SLOTS)) {
        Some(&entry) if (entry ^ vectors.0 << 16) >> 16 == 0 => entry as u16,
        _ => {
            wake::tally(Tally::SubmitterLost);
            NO_ACCOUNT
        }
    }
}

#[btf_tracepoint(function = "block_bio_queue")]
fn awc_bio_queue(ctx: BtfTracePointContext) -> u32 {
    queued(BtfPointer(ctx.arg(0)));
    0
}

#[inline(always)]
fn queued(bio: BtfPointer) -> Option<()> {
    let number = bio.follow(Field::BioDevice).get(Field::BlockDeviceNumber);
    let device = devices::find(number);
    let flags = bio.get(Field::BioOpFlags);
    let op = devices::op(flags)?;

    let task = Task::current();
    // Within another bio's submission, this is a volume's I/O going down its stack of devices.
    if device.volume != NO_VOLUME || task.0.get::<u64>(Field::TaskBioList) == 0 {
        task.note_volume(device.volume);
    }
    let bytes = u64::from(bio.get::<u32>(Field::BioSize));
    let mut account = NO_ACCOUNT;
    if device.volume != NO_VOLUME && bytes != 0 && matches!(op, Op::Read | Op::Write) {
        let mut charged_bytes = bytes;
        let cgroup = charged_cgroup(bio, task, device.volume, flags, &mut charged_bytes);
        let key = AccountKey::new(cgroup, device.volume);
        account = accounts::open(key);
        charge(bio, key, accounts::counters(account)?, flags, charged_bytes);
    }

    if !device.bio_based {
        let vectors = bio.follow(Field::BioVectors).address();
        *value(SUBMITTERS.get_ptr_mut(vectors.slot(SLOTS)))? = vectors.0 << 16 | u64::from(account);
    } else {
        // A bio's size is zero by the time it completes, so the size is counted now.
        super::block_latency::counters(device.disk, op)?.bytes += bytes;
        if pending::begin(&pending::REQUESTS, bio.address(), account, device).is_none() {
            wake::tally(Tally::RequestLost);
        }
    }
    Some(())
}

#[inline(always)]
fn is_write(flags: u32) -> bool {
    flags & 1 == 1
}

/// Direct writes carry both `REQ_SYNC` and `REQ_IDLE` and writeback never does, which is also how
/// the kernel's writeback throttle tells them apart. Journal writes carry `REQ_META` as well.
#[inline(always)]
fn is_direct(flags: u32) -> bool {
    let direct = field(Field::OpSyncMask) | field(Field::OpIdleMask);
    flags & (direct | field(Field::OpMetaMask)) == direct
}

/// Returns the cgroup to charge for `bio`. If several cgroups own its pages, this charges the later
/// ones itself and reduces `bytes` to the first one's part.
#[inline(always)]
fn charged_cgroup(bio: BtfPointer, task: Task, volume: u16, flags: u32, bytes: &mut u64) -> u64 {
    if is_write(flags) && flags & field(Field::OpMetaMask) != 0 {
        SYSTEM_CGROUP
    } else if flags & 0xff == REQ_OP_WRITE && !is_direct(flags) {
        let vectors = bio.follow(Field::BioVectors).address();
        let page = Page::from_struct_page(vectors.follow(Field::VectorPage), volume);
        let (owner, is_shared) = page.owner();
        if is_shared {
            *bytes = charge_later_regions(page, *bytes);
        }
        owner
    } else {
        task.charged_cgroup()
    }
}

#[inline(always)]
fn charge(bio: BtfPointer, key: AccountKey, account: &mut Account, flags: u32, bytes: u64) {
    if !is_write(flags) {
        account.read += bytes;
        account.read_ops += 1;
        return;
    }
    account.written += bytes;
    account.write_ops += 1;
    if is_direct(flags) {
        wake::spend(key.volume(), bytes);
        let steps = files::add_in_steps(&mut account.direct, bytes);
        if steps != 0
            && let Some(inode) = direct_target(bio)
        {
            files::add_written_bytes(key, inode, steps);
            if file_space::volume_of(inode, Filesystem::Xfs).is_some() {
                growth::raise_ceiling(&FileSpace::of_xfs(inode, key.volume(), 0), steps);
            }
        }
    }
}

struct UnchargedRange {
    page: Page,
    bytes: u64,
}

/// One bio can span many regions of a shared file. Charges the owner of each region after the
/// first, and returns the bytes in the first.
#[inline(always)]
fn charge_later_regions(page: Page, bytes: u64) -> u64 {
    let mut range = UnchargedRange { page, bytes };
    let first_bytes = range.take_region();
    // A bio's size has 32 bits, so this covers the longest. The verifier checks a callback
    // once, and a plain loop once for each turn.
    let turns = (1 << 32) / (REGION_PAGES * 4096);
    let (callback, context) = (charge_region as *mut _, (&raw mut range).cast());
    // SAFETY: the callback gets `range` back as its second argument, during the call only.
    unsafe { bpf_loop(turns as u32, callback, context, 0) };
    first_bytes
}

/// Returns non-zero to end the loop.
extern "C" fn charge_region(_turn: u32, range: &mut UnchargedRange) -> u64 {
    if range.bytes == 0 {
        return 1;
    }
    let key = AccountKey::new(range.page.owner().0, range.page.volume);
    let bytes = range.take_region();
    if let Some(account) = accounts::counters(accounts::open(key)) {
        account.written += bytes;
    }
    0
}

impl UnchargedRange {
    /// Moves on to the next region, and returns the bytes that were in this one.
    #[inline(always)]
    fn take_region(&mut self) -> u64 {
        let pages = REGION_PAGES - self.page.index % REGION_PAGES;
        let bytes = self.bytes.min(pages * u64::from(field(Field::PageSize)));
        self.page.index += pages;
        self.bytes -= bytes;
        bytes
    }
}

/// The file of a direct write made through iomap, as ext4's and XFS's are.
#[inline(always)]
fn direct_target(bio: BtfPointer) -> Option<Address> {
    let inode = (bio.address().follow(Field::BioPrivate))
        .follow(Field::DirectIoControl)
        .follow(Field::ControlFile)
        .follow(Field::FileInode);
    // Another submitter keeps something else in the bio, and the chain then leads nowhere.
    let found: u32 = (inode.follow(Field::InodeSuperblock)).get(Field::SuperblockDevice);
    (found == bio.follow(Field::BioDevice).get(Field::BlockDeviceNumber)).then_some(inode)
}
