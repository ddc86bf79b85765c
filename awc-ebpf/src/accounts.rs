//! Counters for each cgroup and volume. Every event lands in some account, so totals add up.
//!
//! They are per CPU, and the kernel never nests a program within itself on a CPU, so a counter
//! that only one program changes needs no atomic.

use awc_common::{Account, AccountKey, LATENCY_BUCKETS, Latencies, NO_VOLUME, Tally};
use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{PerCpuArray, PerCpuHashMap},
};

use crate::{kernel::value, wake};

/// Sized by the daemon, which also removes idle entries.
#[map]
static ACCOUNTS: PerCpuHashMap<AccountKey, Account> = PerCpuHashMap::with_max_entries(1, 0);

/// For each volume, what found no room in `ACCOUNTS`.
#[map]
static OVERFLOW: PerCpuArray<Account> = PerCpuArray::with_max_entries(NO_VOLUME as u32 + 1, 0);

// SAFETY: an account is integers.
static EMPTY: Account = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn key(cgroup: u64, volume: u16) -> AccountKey {
    AccountKey {
        cgroup,
        volume: volume.into(),
    }
}

#[inline(always)]
pub fn open(key: &AccountKey) -> Option<&'static mut Account> {
    if let Some(account) = value(ACCOUNTS.get_ptr_mut(key)) {
        return Some(account);
    }
    if ACCOUNTS.insert(key, &EMPTY, BPF_NOEXIST.into()).is_ok() {
        wake::tally_growth(Tally::AccountsMade);
    }
    value(ACCOUNTS.get_ptr_mut(key)).or_else(|| {
        wake::tally(Tally::AccountOverflow);
        value(OVERFLOW.get_ptr_mut(key.volume as u32))
    })
}

#[inline(always)]
pub fn record_latency(latencies: &mut Latencies, ns: u64) {
    let bucket = u64::BITS - (ns / 16_000).leading_zeros();
    latencies.counts[(bucket as usize).min(LATENCY_BUCKETS - 1)] += 1;
    latencies.sum_ns += ns;
}
