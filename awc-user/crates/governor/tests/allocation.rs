//! Counts this thread's allocations while claims are admitted, refused, parked and cancelled.

#![allow(
    unsafe_code,
    reason = "a global allocator cannot be written without it"
)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    hint::black_box,
    pin::pin,
    task::{Context, Waker},
};

use awc_governor::{Claim, Gate, Governor, Lane, Reserve, Settings, TenantKey};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: `ptr` came from `System.alloc` with this layout.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[tokio::test(start_paused = true)]
async fn nothing_allocates_after_construction() {
    let mut settings = Settings::default();
    settings.max_concurrency = 2;
    settings.max_waiters = 2;
    settings.max_waiters_per_tenant = 1;
    let governor = Governor::new(settings).unwrap();
    let reserve = Reserve::new(1);
    let plain = Claim::new(Lane::Cheap);
    let tenant = |n| plain.tenant(TenantKey::new(n)).memory(1).leaving(&reserve);
    let cx = &mut Context::from_waker(Waker::noop());
    // The runtime allocates the first time it sleeps.
    tokio::time::sleep(governor.settings().interval).await;

    let before = ALLOCATIONS.get();
    let first = governor.admit(tenant(0)).await.unwrap().into_owned();
    first.grow(u64::MAX);
    let gate = |claim| governor.try_admit(claim).unwrap_err().gate();
    assert_eq!(gate(tenant(1)), Gate::Reserve);
    assert_eq!(gate(plain.memory(1)), Gate::Memory);
    let second = governor.try_admit(plain).unwrap();
    assert_eq!(gate(plain), Gate::Concurrency);
    let expired = governor.admit(plain).await.unwrap_err();
    assert_eq!(expired.gate(), Gate::Concurrency);
    {
        let mut admitted = pin!(governor.admit(tenant(1)));
        assert!(admitted.as_mut().poll(cx).is_pending());
        let refused = governor.admit(tenant(1)).await.unwrap_err();
        assert_eq!(refused.gate(), Gate::TenantWaiters);
        let mut cancelled = pin!(governor.admit(tenant(u16::MAX)));
        assert!(cancelled.as_mut().poll(cx).is_pending());
        let refusal = governor.admit(plain).await.unwrap_err();
        assert_eq!(refusal.gate(), Gate::Waiters);
        drop((first, second));
        drop(admitted.await.unwrap());
    }
    assert_eq!(governor.snapshot().cancelled, 1);
    assert_eq!(ALLOCATIONS.get(), before);

    black_box(Box::new(0u8));
    assert_eq!(ALLOCATIONS.get(), before + 1, "the counter must be live");
}
