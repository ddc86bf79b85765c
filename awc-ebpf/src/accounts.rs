//! Counters for each cgroup and volume. Every event lands in some account, so totals add up.
//!
//! The counters are per CPU, and the kernel never nests a program within itself on a CPU, so a
//! counter that only one program changes needs no atomic operation.

use awc_common::{
    Account, AccountKey, FIRST_KEYED_ACCOUNT, Field, KeySet, LATENCY_BUCKETS, Latencies, Tally,
    overflow_account,
};
use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, PerCpuArray};

use crate::kernel::{Address, value};
use crate::tasks::Task;
use crate::{atomic, devices, wake};

/// The daemon sets this value, sizes the two maps below, and frees accounts that have gone idle.
#[unsafe(no_mangle)]
static KEY_SETS: Global<u32> = Global::new(1);

#[map]
static ACCOUNT_KEYS: Array<KeySet> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[map]
static ACCOUNTS: PerCpuArray<Account> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn counters(number: u16) -> Option<&'static mut Account> {
    value(ACCOUNTS.get_ptr_mut(number.into()))
}

/// Returns the number of this key's account, and makes the account if there is none.
#[inline(always)]
pub fn open(key: AccountKey) -> u16 {
    match search(key, 0, |slot| *slot == key.0) {
        0 => open_in_either_set(key) as u16,
        number => number,
    }
}

/// Looks in the key's second set, which is used when its first is full, and then takes a free slot.
/// Two CPUs that race may give a key two slots, which is harmless: the daemon adds up both.
#[inline(always)]
fn open_in_either_set(key: AccountKey) -> u32 {
    let found = search(key, 1, |slot| *slot == key.0);
    if found != 0 {
        return found.into();
    }
    for choice in 0..2 {
        let claimed = search(key, choice, |slot| {
            *slot == 0 && atomic::store_if_zero(slot, key.0)
        });
        if claimed != 0 {
            wake::tally_growth(Tally::AccountsMade);
            return claimed.into();
        }
    }
    wake::tally(Tally::AccountOverflow);
    overflow_account(key.volume()).into()
}

/// Returns the account of the first slot that `accept` takes in one of the key's two sets, or zero.
#[inline(always)]
fn search(key: AccountKey, choice: u32, accept: impl Fn(&mut u64) -> bool) -> u16 {
    let index = Address(key.0.rotate_left(choice * 17)).slot(KEY_SETS.load());
    let Some(set) = value(ACCOUNT_KEYS.get_ptr_mut(index)) else {
        return 0;
    };
    let first = FIRST_KEYED_ACCOUNT + index as u16 * set.len() as u16;
    (set.iter_mut().position(accept)).map_or(0, |way| first + way as u16)
}

/// Charges the running task for blocks that a filesystem has allocated at once.
#[inline(always)]
pub fn add_allocated(superblock: Address, blocks: u64) -> Option<()> {
    let volume = devices::volume(superblock.get(Field::SuperblockDevice))?;
    let bytes = blocks << superblock.get::<u8>(Field::SuperblockBlockBits);
    let key = AccountKey::new(Task::current().charged_cgroup(), volume);
    atomic::add(&mut counters(open(key))?.allocated, bytes);
    wake::spend(volume, bytes)
}

#[inline(always)]
pub fn record_latency(latencies: &mut Latencies, ns: u64) {
    let bucket = u64::BITS - (ns / 16_000).leading_zeros();
    latencies.counts[(bucket as usize).min(LATENCY_BUCKETS - 1)] += 1;
    latencies.sum_ns += ns;
}
