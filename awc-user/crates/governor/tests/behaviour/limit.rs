//! The adaptive limit under simulated load, and the operator's reserve as it shrinks.

use std::time::Duration;

use awc_governor::Reserve;
use tokio::{task::JoinSet, time::sleep};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Clients that each run one 200 ms operation after another.
fn load(governor: &Governor, claim: Claim<'static>, clients: usize) -> JoinSet<()> {
    let client = |governor: Governor| async move {
        loop {
            if let Ok(_permit) = governor.admit(claim).await {
                sleep(SECOND / 5).await;
            }
        }
    };
    (0..clients).map(|_| client(governor.clone())).collect()
}

#[tokio::test(start_paused = true)]
async fn the_limit_falls_in_an_overload_and_climbs_back_after_it() {
    let governor = governor(100);
    assert_eq!(governor.snapshot().limit, 100);
    let mut flood = load(&governor, READ, 250);
    sleep(12 * SECOND).await;
    let now = governor.snapshot();
    assert_eq!((now.limit, now.running), (10, 10));
    flood.shutdown().await;

    // In another lane: the flooded lane's window must not outlive its queue.
    for expected in 11..=100 {
        drop(governor.admit(CHEAP).await.unwrap());
        assert_eq!(governor.snapshot().limit, expected);
    }
    let _held = hold(&governor, WRITE, 100);
    let refused = facts(governor.try_admit(WRITE));
    assert_eq!(refused, (Gate::Concurrency, 100, 100));
}

#[tokio::test(start_paused = true)]
async fn a_load_that_only_the_floor_makes_queue_does_not_pin_the_limit() {
    let governor = governor(100);
    let _steady = load(&governor, READ, 50);
    let mut flood = load(&governor, READ, 200);
    sleep(12 * SECOND).await;
    assert_eq!(governor.snapshot().limit, 10);
    flood.shutdown().await;
    sleep(20 * SECOND).await;
    let now = governor.snapshot();
    assert_eq!((now.limit, now.waiting), (100, 0));
}

#[tokio::test(start_paused = true)]
async fn the_operator_gets_in_at_once_all_the_way_to_the_floor() {
    static RESERVE: Reserve = Reserve::new(4);
    let tenant = READ.tenant(ALICE).leaving(&RESERVE);
    // With 96 stuck, the limit falls far below what is running and only deadlines are samples.
    for stuck in [0, 96] {
        let governor = governor_with(100, |s| s.park_deadline = SECOND);
        let _stuck = hold(&governor, tenant, stuck);
        let mut floods = vec![load(&governor, tenant, 125)];
        sleep(SECOND / 2).await;
        floods.push(load(&governor, tenant, 125));
        for _ in 0..14 {
            sleep(SECOND).await;
            assert!(governor.snapshot().waiting > 0);
            let _operator = [CHEAP, WRITE].map(|claim| hold(&governor, claim, 2));
            let is_refused = governor.try_admit(CHEAP).is_err();
            assert!(is_refused, "the reserve is four slots");
        }
        assert_eq!(governor.snapshot().limit, 10);
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_shrunk_to_the_reserve_still_serves_tenants() {
    static RESERVE: Reserve = Reserve::new(12);
    let governor = governor(20);
    let _flood = load(&governor, READ.leaving(&RESERVE), 30);
    sleep(8 * SECOND).await;
    let now = governor.snapshot();
    assert_eq!((now.limit, now.running), (10, 1));
    assert_eq!(hold(&governor, CHEAP, 12).len(), 12);
}
