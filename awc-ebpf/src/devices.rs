//! Which volume and disk a device number stands for, and what a block operation is.

use awc_common::{Device, NO_VOLUME, Op};
use aya_ebpf::{macros::map, maps::HashMap};

use crate::kernel::value;

/// Kept by the daemon. Keys are the kernel's own `dev_t`: major << 20 | minor.
#[map]
static DEVICES: HashMap<u32, Device> = HashMap::with_max_entries(2048, 0);

#[inline(always)]
pub fn find(number: u32) -> Option<Device> {
    value(DEVICES.get_ptr_mut(number)).map(|device| *device)
}

/// The watched volume on this device.
#[inline(always)]
pub fn volume(number: u32) -> Option<u16> {
    Some(find(number)?.volume).filter(|&volume| volume != NO_VOLUME)
}

/// Classifies `enum req_op`, the low byte of the flags. Odd operations write, and those from
/// 32 up are the drivers' private commands.
#[inline(always)]
pub fn op(flags: u32) -> Option<Op> {
    match flags & 0xff {
        0 => Some(Op::Read),
        2 => Some(Op::Flush),
        3 => Some(Op::Discard),
        op if op < 32 && op & 1 == 1 => Some(Op::Write),
        _ => None,
    }
}
