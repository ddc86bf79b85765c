//! The wake-up ring, the byte budgets that ring it, and the probes' counts about themselves.
//!
//! The daemon splits a volume's budget into a share for each CPU, so spending writes no shared
//! memory. Bytes left over from an earlier budget only make the next ring come sooner.

use awc_common::{DISARMED, MAX_VOLUMES, Tally, WAKE_ACCOUNTING};
use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};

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

/// Rings once when this CPU has used its share, then stays quiet until the daemon sets another.
#[inline(always)]
pub fn spend(volume: u16, bytes: u64) -> Option<()> {
    let share = value(SHARES.get_ptr_mut(volume.into()))?;
    let spent = value(SPENT.get_ptr_mut(volume.into()))?;
    *spent += bytes;
    if *spent >= *share {
        *spent = 0;
        atomic::store(share, DISARMED);
        ring(volume.into());
    }
    Some(())
}

/// Counts one more, and returns the count.
#[inline(always)]
pub fn tally(what: Tally) -> u64 {
    value(TALLIES.get_ptr_mut(what as u32)).map_or(0, |count| atomic::add(count, 1))
}

/// Counts a new map entry, and calls the daemon to drain the map before a burst can fill it.
#[inline(always)]
pub fn tally_growth(what: Tally) {
    if tally(what).is_multiple_of(GROWTH_BETWEEN_WAKE_UPS) {
        ring(WAKE_ACCOUNTING);
    }
}

#[inline(always)]
fn ring(message: u32) {
    if WAKE_UPS.output::<u32>(message, 0).is_err() {
        tally(Tally::WakeLost);
    }
}
