//! Deadlines, cancellation, bounds on waiters, and wake-ups across runtimes.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    task::{JoinSet, yield_now},
    time::Instant,
};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_waiter_passed_over_many_times_is_shed_once_at_its_deadline() {
    let governor = governor(4);
    let _held = hold(&governor, WRITE.memory(BUDGET), 1);
    let start = Instant::now();
    let waiter = Waiter::park(&governor, WRITE.memory(1));
    for _ in 0..20 {
        drop(hold(&governor, CHEAP, 3));
    }
    assert_eq!(facts(waiter.0.await), (Gate::Memory, BUDGET, BUDGET + 1));
    assert_eq!(start.elapsed(), Duration::from_secs(10));
    assert_eq!(sheds(&governor), [(Gate::Memory, 1)]);
}

#[tokio::test(start_paused = true)]
async fn waiters_go_oldest_first_and_ahead_of_newcomers() {
    let governor = governor(1);
    let mut held = governor.try_admit(WRITE).ok();
    for mut waiter in Waiter::many(&governor, WRITE, 5) {
        drop(held);
        assert!(governor.try_admit(WRITE).is_err());
        held = waiter.admitted();
        assert!(held.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_waiters_leave_exact_counts_and_no_shed() {
    let governor = governor(1);
    let held = hold(&governor, WRITE, 1);
    let mut waiters = Waiter::many(&governor, READ.tenant(ALICE).memory(10), 3);
    let now = governor.snapshot();
    assert_eq!(now.running, 1);
    assert_eq!(now.memory_bytes, 0);
    assert_eq!(now.lane(Lane::Read).waiting, 3);
    waiters.remove(1);
    assert_eq!(governor.tenant_load(ALICE).waiting, 2);
    drop(held);
    // This waiter was given the slot, and is dropped before it sees that.
    waiters.remove(0);
    assert!(waiters[0].admitted().is_some());
    assert_idle(&governor);
    let cancelled = governor.snapshot().cancelled;
    assert_eq!((cancelled, sheds(&governor)), (2, vec![]));
}

#[tokio::test(start_paused = true)]
async fn full_queues_refuse_at_once() {
    let governor = governor_with(1, |s| (s.max_waiters, s.max_waiters_per_tenant) = (3, 2));
    let (_held, start) = (hold(&governor, WRITE, 1), Instant::now());
    let (alice, bob) = (WRITE.tenant(ALICE), WRITE.tenant(BOB));
    let mut waiters = Waiter::many(&governor, alice, 2);
    let refused = facts(governor.admit(alice).await);
    assert_eq!(refused, (Gate::TenantWaiters, 2, 2));
    waiters.push(Waiter::park(&governor, bob));
    assert_eq!(facts(governor.admit(bob).await), (Gate::Waiters, 3, 3));
    assert_eq!(start.elapsed(), Duration::ZERO);
    let expected = [(Gate::Waiters, 1), (Gate::TenantWaiters, 1)];
    assert_eq!(sheds(&governor), expected);
    waiters.remove(0);
    Waiter::park(&governor, alice);
}

#[tokio::test(start_paused = true)]
async fn one_release_wakes_every_waiter_it_makes_room_for() {
    let governor = governor(100);
    let (held, start) = (hold(&governor, WRITE.memory(BUDGET), 1), Instant::now());
    let mut tasks = JoinSet::new();
    for _ in 0..50 {
        let governor = governor.clone();
        tasks.spawn(async move { governor.admit(READ.memory(1)).await.unwrap().into_owned() });
    }
    while governor.snapshot().waiting < 50 {
        yield_now().await;
    }
    drop(held);
    assert_eq!(tasks.join_all().await.len(), 50);
    assert_eq!(start.elapsed(), Duration::ZERO, "a timer did the waking");
}

#[test]
fn runtimes_on_several_threads_share_the_limit_and_lose_no_wake_up() {
    static INSIDE: AtomicU32 = AtomicU32::new(0);
    let governor = governor_with(3, |s| s.park_deadline = Duration::from_secs(300));
    let client = |governor: Governor, claim: Claim<'static>| async move {
        for _ in 0..200 {
            let start = Instant::now();
            let _permit = governor.admit(claim).await.unwrap();
            assert!(start.elapsed() < governor.settings().park_deadline);
            assert!(INSIDE.fetch_add(1, SeqCst) < 3);
            yield_now().await;
            INSIDE.fetch_sub(1, SeqCst);
        }
    };
    std::thread::scope(|scope| {
        for claim in [
            CHEAP,
            READ.tenant(ALICE).memory(300),
            WRITE.tenant(BOB).memory(600),
        ] {
            let clients: Vec<_> = (0..5).map(|_| client(governor.clone(), claim)).collect();
            scope.spawn(|| {
                let runtime = tokio::runtime::Builder::new_current_thread()
                    .enable_time()
                    .build();
                runtime
                    .unwrap()
                    .block_on(async { JoinSet::from_iter(clients).join_all().await });
            });
        }
    });
    assert!(governor.snapshot().parked > 0);
    assert_idle(&governor);
}
