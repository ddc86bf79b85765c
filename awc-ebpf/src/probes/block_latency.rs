//! Hooks: `block_rq_issue`, `block_rq_complete`, `block_bio_complete`. Keeps each disk's bytes,
//! latencies and outstanding requests, and each account's latencies.
//!
//! A request is timed from when the driver gets it. Time in the queue above grows with load on
//! a healthy disk, and shows in `io_wait`. Devices that issue no requests are timed by bio.

use awc_common::{Device, DiskCounters, Field, MAX_DISKS, NO_ACCOUNT, NO_DISK, Op, Pending, Tally};
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::BtfTracePointContext;

use crate::kernel::{BtfPointer, now, value};
use crate::pending::REQUESTS;
use crate::{accounts, devices, pending, wake};

#[map]
static DISKS: PerCpuArray<DiskCounters> =
    PerCpuArray::with_max_entries(MAX_DISKS as u32 * Op::COUNT, 0);

#[inline(always)]
pub fn counters(disk: u16, op: Op) -> Option<&'static mut DiskCounters> {
    value(DISKS.get_ptr_mut(op.index(disk)))
}

#[btf_tracepoint(function = "block_rq_issue")]
fn awc_rq_issue(ctx: BtfTracePointContext) -> u32 {
    issued(BtfPointer(ctx.arg(0)));
    0
}

#[btf_tracepoint(function = "block_rq_complete")]
fn awc_rq_done(ctx: BtfTracePointContext) -> u32 {
    request_done(BtfPointer(ctx.arg(0)), ctx.arg(2));
    0
}

#[btf_tracepoint(function = "block_bio_complete")]
fn awc_bio_done(ctx: BtfTracePointContext) -> u32 {
    bio_done(BtfPointer(ctx.arg(1)));
    0
}

#[inline(always)]
fn disk_of(request: BtfPointer) -> Device {
    let disk = request.follow(Field::RequestQueue).follow(Field::QueueDisk);
    devices::find(disk.get::<u32>(Field::DiskMajor) << 20 | disk.get::<u32>(Field::DiskMinor))
}

#[inline(always)]
fn issued(request: BtfPointer) -> Option<()> {
    devices::op(request.get(Field::RequestOpFlags))?;
    let disk = disk_of(request);
    if disk.disk == NO_DISK {
        return None;
    }
    let bio = request.follow(Field::RequestBio);
    // A flush has no bio, and even a guarded load through null is slow.
    let account = match bio.0 {
        0 => NO_ACCOUNT,
        _ => super::block_io::account_of(bio),
    };
    if pending::begin(&REQUESTS, request.address(), account, disk).is_none() {
        wake::tally(Tally::RequestLost);
    }
    Some(())
}

#[inline(always)]
fn request_done(request: BtfPointer, bytes: u32) -> Option<()> {
    let op = devices::op(request.get(Field::RequestOpFlags))?;
    let Some(entry) = pending::find(&REQUESTS, request.address()) else {
        // The request was not timed, but its bytes count and it shows that the disk is alive.
        if bytes != 0 {
            let disk = counters(disk_of(request).disk, op)?;
            disk.bytes += u64::from(bytes);
            disk.last_done_ns = now();
        }
        return None;
    };
    let disk = counters(Device::unpack(entry.device).disk, op)?;
    disk.bytes += u64::from(bytes);
    // A driver may complete a request in parts.
    if bytes < request.get(Field::RequestBytesLeft) {
        return None;
    }
    finish(entry, disk)
}

#[inline(always)]
fn bio_done(bio: BtfPointer) -> Option<()> {
    let entry = pending::find(&REQUESTS, bio.address())?;
    let op = devices::op(bio.get(Field::BioOpFlags))?;
    let disk = counters(Device::unpack(entry.device).disk, op)?;
    finish(entry, disk)
}

/// A disk completes either requests or bios, so only one program changes these counters.
#[inline(always)]
fn finish(entry: &mut Pending, disk: &mut DiskCounters) -> Option<()> {
    let ended = pending::end(entry)?;
    disk.last_done_ns = now();
    let ns = disk.last_done_ns.saturating_sub(ended.since_ns);
    accounts::record_latency(&mut disk.latencies, ns);
    if ended.account != NO_ACCOUNT.into() {
        let account = accounts::counters(ended.account as u16)?;
        accounts::record_latency(&mut account.latencies, ns);
    }
    Some(())
}
