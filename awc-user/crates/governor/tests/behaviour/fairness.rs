//! Who gets the next slot: lanes, tenants, and large claims among small ones.

use std::collections::VecDeque;

use awc_governor::Reserve;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_lane_holds_back_the_lesser_of_its_floor_and_its_waiters() {
    for (lane, waiters, held_back) in [
        (CHEAP, 0, 0),
        (CHEAP, 1, 1),
        (CHEAP, 9, 4),
        (READ, 3, 3),
        (READ, 9, 8),
    ] {
        let governor = governor(32);
        let mut held = hold(&governor, WRITE.memory(BUDGET), 1);
        let _parked = Waiter::many(&governor, lane.memory(1), waiters);
        held.extend(std::iter::from_fn(|| governor.try_admit(WRITE).ok()));
        assert_eq!(held.len(), 32 - held_back);
    }
}

#[tokio::test(start_paused = true)]
async fn lanes_reach_their_floors_ahead_of_older_writes() {
    let governor = governor(16);
    let mut held = hold(&governor, WRITE, 16);
    let _parked = [WRITE, READ, CHEAP].map(|claim| Waiter::many(&governor, claim, 20));
    let running =
        || [Lane::Cheap, Lane::Read, Lane::Write].map(|l| governor.snapshot().lane(l).running);
    held.truncate(10);
    assert_eq!(running(), [2, 4, 10]);
    held.clear();
    assert_eq!(running(), [2, 4, 10]);
}

/// Keeps 20 claims of each kind parked while the oldest operation ends, 600 times over. Returns
/// how often each kind was admitted.
fn flood<const N: usize>(governor: &Governor, claims: [Claim<'_>; N]) -> [u32; N] {
    let mut running: VecDeque<_> =
        std::iter::from_fn(|| governor.try_admit(claims[0]).ok()).collect();
    let mut queues = claims.map(|claim| VecDeque::from(Waiter::many(governor, claim, 20)));
    let mut admitted = [0; N];
    for _ in 0..600 {
        running.pop_front();
        for (kind, queue) in queues.iter_mut().enumerate() {
            while let Some(permit) = queue[0].admitted() {
                running.push_back(permit);
                queue.pop_front();
                queue.push_back(Waiter::park(governor, claims[kind]));
                admitted[kind] += 1;
            }
        }
    }
    admitted
}

#[tokio::test(start_paused = true)]
async fn no_lane_starves_when_all_are_flooded() {
    // The last reserve leaves fewer slots than the floors add up to.
    for (slots, reserved) in [(1, 0), (2, 0), (10, 0), (10, 4), (32, 4), (16, 14)] {
        let reserve = Reserve::new(reserved);
        let claims = [CHEAP, READ, WRITE].map(|c| c.leaving(&reserve));
        let admitted = flood(&governor(slots), claims);
        let is_fair = admitted.iter().all(|&n| n >= 20);
        assert!(is_fair, "{slots} less {reserved}: {admitted:?}");
        assert_eq!(admitted.iter().sum::<u32>(), 600, "a slot was left idle");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_share_binds_only_while_another_waits() {
    let governor = governor(6);
    let (alice, bob) = (WRITE.tenant(ALICE), WRITE.tenant(BOB));
    let running = || [ALICE, BOB].map(|tenant| governor.tenant_load(tenant).running);
    let mut held = hold(&governor, alice, 6);
    let _older = Waiter::many(&governor, alice, 10);
    let newer = Waiter::many(&governor, bob, 10);
    held.truncate(3);
    assert_eq!(running(), [3, 3]);
    held.clear();
    assert_eq!(running(), [3, 3]);
    drop(newer);
    assert_eq!(running(), [6, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_share_refusal_names_the_share() {
    let governor = governor(6);
    let _held = hold(&governor, WRITE.tenant(ALICE).memory(250), 4);
    let bob = Waiter::park(&governor, WRITE.tenant(BOB).memory(1));
    let refused = facts(governor.try_admit(WRITE.tenant(ALICE)));
    assert_eq!(refused, (Gate::TenantShare, 3, 4));
    drop(bob);
    assert!(governor.try_admit(WRITE.tenant(ALICE)).is_ok());
}

#[tokio::test(start_paused = true)]
async fn small_claims_queue_behind_a_large_one_until_it_leaves() {
    let governor = governor(6);
    let _held = hold(&governor, READ.memory(500), 1);
    let large = Waiter::park(&governor, WRITE.memory(600));
    let mut small = Waiter::park(&governor, READ.memory(1));
    drop(large);
    assert!(small.admitted().is_some());
}
