//! An allocator for unit tests that measures peak heap use, to bound what a parser allocates.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// A crate whose tests call [`assert_peak_heap`] makes this its global allocator under `cfg(test)`.
pub struct MeteredAllocator;

#[cfg(test)]
#[global_allocator]
static METER: MeteredAllocator = MeteredAllocator;

thread_local! {
    /// The bytes that this thread holds, and their peak, since the measurement began.
    static HELD: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

// SAFETY: each call is passed to the system's allocator as it came.
unsafe impl GlobalAlloc for MeteredAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (held, peak) = HELD.get();
        let held = held.saturating_add(layout.size());
        HELD.set((held, peak.max(held)));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        let (held, peak) = HELD.get();
        HELD.set((held.saturating_sub(layout.size()), peak));
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Fails if `work` at any moment holds more than `limit` bytes on this thread.
#[track_caller]
pub fn assert_peak_heap<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    HELD.set((0, 0));
    let outcome = work();
    let (_, peak) = HELD.get();
    assert!(peak <= limit, "it held {peak} bytes, and may hold {limit}");
    outcome
}

#[test]
#[should_panic = "it held 1001 bytes"]
fn what_was_freed_again_counts() {
    assert_peak_heap(1000, || drop(std::hint::black_box(vec![0_u8; 1001])));
}
