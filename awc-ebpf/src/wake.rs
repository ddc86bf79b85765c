//! Wakes the daemon when a volume's byte budget is spent, and counts the probes' own events.
//!
//! The daemon splits a volume's budget into a share for each CPU, so spending writes no shared
//! memory. Bytes left over from an earlier budget only make the next wake-up come sooner.

use awc_common::{DISARMED, MAX_VOLUMES, Tally, WAKE_ACCOUNTING};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray, RingBuf};

use crate::{atomic, kernel::value};

#[map]
static WAKE_UPS: RingBuf = RingBuf::with_byte_size(64 * 1024, 0);

#[map]
static SHARES: Array<u64> = Array::with_max_entries(MAX_VOLUMES as u32, 0);

#[map]
static SPENT: PerCpuArray<u64> = PerCpuArray::with_max_entries(MAX_VOLUMES as u32, 0);

#[map]
static TALLIES: Array<u64> = Array::with_max_entries(Tally::COUNT, 0);

/// The maps that [`tally_growth`] watches hold at least four times this many entries.
const GROWTH_BETWEEN_WAKE_UPS: u64 = 256;

/// Wakes the daemon once this CPU has spent its share, and not again until the share is set anew.
#[inline(always)]
pub fn spend(volume: u16, bytes: u64) -> Option<()> {
    let share = value(SHARES.get_ptr_mut(volume.into()))?;
    let spent = value(SPENT.get_ptr_mut(volume.into()))?;
    *spent += bytes;
    if *spent >= *share {
        *spent = 0;
        atomic::store(share, DISARMED);
        wake_daemon(volume.into());
    }
    Some(())
}

/// Adds one to a counter, and returns its new value.
#[inline(always)]
pub fn tally(what: Tally) -> u64 {
    value(TALLIES.get_ptr_mut(what as u32)).map_or(0, |count| atomic::add(count, 1))
}

/// Counts a new map entry, and wakes the daemon to drain the map before a burst can fill it.
#[inline(always)]
pub fn tally_growth(what: Tally) {
    if tally(what).is_multiple_of(GROWTH_BETWEEN_WAKE_UPS) {
        wake_daemon(WAKE_ACCOUNTING);
    }
}

#[inline(always)]
fn wake_daemon(message: u32) {
    if WAKE_UPS.output::<u32>(message, 0).is_err() {
        tally(Tally::WakeLost);
    }
}
