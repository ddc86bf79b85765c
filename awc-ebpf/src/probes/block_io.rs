//! Hook: `block_bio_queue`. Charges the bytes and operations that enter a volume's device to
//! the cgroup that caused them, and passes that on for `block_latency` to time.

use awc_common::{Account, AccountKey, Field, NO_ACCOUNT, NO_VOLUME, Op, SYSTEM_CGROUP, Tally};
use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::Array,
    programs::BtfTracePointContext,
};

use crate::{
    accounts, devices, files,
    kernel::{Address, Typed, field, value},
    owners::{Page, REGION_PAGES},
    pending,
    tasks::Task,
    wake,
};

const REQ_OP_WRITE: u32 = 1;
const SLOTS: u32 = 16384;

/// Who each queued bio is for: the address of its vector, which the parts of a split bio share,
/// shifted to make room for an account. Entries are only ever overwritten, since whatever uses
/// an address next passes through here first.
#[map]
static SUBMITTERS: Array<u64> = Array::with_max_entries(SLOTS, 0);

/// The account that `bio` was queued for, unless another bio has taken its slot.
#[inline(always)]
pub fn account_of(bio: Typed) -> u16 {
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
    queued(Typed(ctx.arg(0)));
    0
}

#[inline(always)]
fn queued(bio: Typed) -> Option<()> {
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
        let mut owed = bytes;
        let cgroup = payer(bio, task, device.volume, flags, &mut owed);
        let key = AccountKey::new(cgroup, device.volume);
        account = accounts::open(key);
        charge(bio, key, accounts::counters(account)?, flags, owed);
    }

    if !device.bio_based {
        let vectors = bio.follow(Field::BioVectors).address();
        *value(SUBMITTERS.get_ptr_mut(vectors.slot(SLOTS)))? = vectors.0 << 16 | u64::from(account);
    } else {
        // The size is spent by the time the bio completes, so it is counted now.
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

/// Direct writes carry both of these flags and writeback never does; the kernel's own writeback
/// throttle tells them apart in the same way. Journals carry them too, but also the third.
#[inline(always)]
fn is_direct(flags: u32) -> bool {
    let direct = field(Field::OpSyncMask) | field(Field::OpIdleMask);
    flags & (direct | field(Field::OpMetaMask)) == direct
}

/// Where several cgroups pay, charges the others and leaves in `bytes` what the first owes.
#[inline(always)]
fn payer(bio: Typed, task: Task, volume: u16, flags: u32, bytes: &mut u64) -> u64 {
    if is_write(flags) && flags & field(Field::OpMetaMask) != 0 {
        SYSTEM_CGROUP
    } else if flags & 0xff == REQ_OP_WRITE && !is_direct(flags) {
        let vectors = bio.follow(Field::BioVectors).address();
        let mut page = Page::behind(vectors.follow(Field::VectorPage), volume);
        let (owner, is_shared) = page.owner();
        if is_shared {
            *bytes = charge_later_regions(&mut page, *bytes);
        }
        owner
    } else {
        task.payer()
    }
}

#[inline(always)]
fn charge(bio: Typed, key: AccountKey, account: &mut Account, flags: u32, bytes: u64) {
    if !is_write(flags) {
        account.read += bytes;
        account.read_ops += 1;
        return;
    }
    account.written += bytes;
    account.write_ops += 1;
    if is_direct(flags) {
        wake::spend(key.volume(), bytes);
        let steps = files::advance(&mut account.direct, bytes);
        if steps != 0
            && let Some(inode) = direct_target(bio)
        {
            files::credit(key, inode, steps);
        }
    }
}

/// One bio can carry a long run of a shared file. Charges all but the region where it starts, and
/// returns the bytes in that one. A run of more than `MAX_PARTS` regions is sampled evenly.
#[inline(never)]
fn charge_later_regions(page: &mut Page, bytes: u64) -> u64 {
    const MAX_PARTS: u64 = 32;
    let page_bytes = u64::from(field(Field::PageSize));
    let first_pages = REGION_PAGES - page.index % REGION_PAGES;
    let first_bytes = bytes.min(first_pages * page_bytes);
    let mut left = bytes - first_bytes;
    // The page size is never zero, but the compiler would check.
    let stride = (left / (MAX_PARTS * REGION_PAGES * page_bytes).max(1) + 1) * REGION_PAGES;
    page.index += first_pages;
    for _ in 0..MAX_PARTS {
        if left == 0 {
            break;
        }
        let part = left.min(stride * page_bytes);
        let key = AccountKey::new(page.owner().0, page.volume);
        if let Some(account) = accounts::counters(accounts::open(key)) {
            account.written += part;
        }
        left -= part;
        page.index += stride;
    }
    first_bytes
}

/// The file of a direct write made through iomap, as ext4's and XFS's are.
#[inline(always)]
fn direct_target(bio: Typed) -> Option<Address> {
    let inode = (bio.address().follow(Field::BioPrivate))
        .follow(Field::DirectIoControl)
        .follow(Field::ControlFile)
        .follow(Field::FileInode);
    // Another submitter keeps something else in the bio, and the chain then leads nowhere.
    let found: u32 = (inode.follow(Field::InodeSuperblock)).get(Field::SuperblockDevice);
    (found == bio.follow(Field::BioDevice).get(Field::BlockDeviceNumber)).then_some(inode)
}
