//! No hook: the daemon runs this program itself, to check that a request is still in flight, a task
//! still waits or a file is deleted. The kernel skips a program that would interrupt itself, so a
//! completion can go unseen, and that must not look like a hung disk.

use core::ffi::c_void;

use aya_ebpf::programs::RawTracePointContext;

use crate::kernel::Address;

/// Returns the 32 bits at an address. Declared by hand, as aya's macro discards the result.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
fn awc_peek(ctx: *mut c_void) -> u32 {
    Address(RawTracePointContext::new(ctx).arg(0)).at(0)
}
