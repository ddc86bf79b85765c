//! The limiter and single flight, on paused time. Futures are polled by hand to fix their order.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use backon::BackoffBuilder;
use tokio::time::{Instant, advance};

use super::*;
use crate::tenant::TenantId;

fn tenants() -> [TenantId; 3] {
    ["a", "b", "c"].map(|name| name.parse().unwrap())
}

fn limiter(change: impl FnOnce(&mut Settings)) -> Limiter {
    let mut settings = Settings::default();
    change(&mut settings);
    Limiter::new(settings)
}

fn poll<F: Future>(future: &mut Pin<Box<F>>) -> Option<F::Output> {
    let mut context = Context::from_waker(Waker::noop());
    match future.as_mut().poll(&mut context) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

#[track_caller]
fn waiting<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll(&mut future).is_none(), "it did not wait");
    future
}

#[track_caller]
fn at_once<F: Future>(future: F) -> F::Output {
    poll(&mut Box::pin(future)).expect("it waited")
}

#[tokio::test(start_paused = true)]
async fn each_bound_makes_demand_wait_and_throttles_prefetch_by_name() {
    let [a, ..] = tenants();
    type Tighten = fn(&mut Settings);
    let cases: [(Tighten, _, _, _); 4] = [
        (
            |s| s.max_remote_fetches = 0,
            "cache.max_remote_fetches",
            1,
            2,
        ),
        (
            |s| s.max_remote_fetches_per_tenant = 0,
            "cache.max_remote_fetches_per_tenant",
            1,
            2,
        ),
        (
            |s| s.max_bytes_in_flight = 150,
            "cache.max_bytes_in_flight",
            150,
            200,
        ),
        (
            |s| s.max_fetch_bytes_per_second_per_tenant = 100,
            "cache.max_fetch_bytes_per_second_per_tenant",
            100,
            200,
        ),
    ];
    for (tighten, key, value, observed) in cases {
        let limiter = limiter(tighten);
        let held = at_once(limiter.demand(&a, Some(100))).unwrap();
        let refusal = Refusal::Throttled(Limit {
            key,
            value,
            observed,
        });
        assert_eq!(limiter.prefetch(&a, Some(100)).err(), Some(refusal));
        let next = waiting(limiter.demand(&a, Some(100)));
        let busy = Counters {
            queued: 1,
            in_flight: 1,
            bytes_in_flight: 100,
            demand_admitted: 1,
            prefetch_throttled: 1,
            ..Counters::default()
        };
        assert_eq!(limiter.counters(), busy);
        drop(held);
        drop(next.await.unwrap());
        let idle = Counters {
            demand_admitted: 2,
            prefetch_throttled: 1,
            ..Counters::default()
        };
        assert_eq!(limiter.counters(), idle);
    }
}

#[test]
fn prefetch_has_its_own_bound_which_demand_ignores() {
    let ([a, ..], limiter) = (tenants(), limiter(|s| s.max_prefetch_fetches = 0));
    let _held = limiter.prefetch(&a, None).unwrap();
    let refusal = limiter.prefetch(&a, None).err().unwrap();
    let expected = "prefetch is throttled: cache.max_prefetch_fetches is 1, observed 2";
    assert_eq!(refusal.to_string(), expected);
    let _demand = at_once(limiter.demand(&a, None)).unwrap();
    let counters = limiter.counters();
    assert_eq!(counters.prefetch_admitted, 1);
    assert_eq!(counters.bytes_in_flight, 2 << 20);
}

#[test]
fn released_room_goes_to_waiting_demand_before_prefetch() {
    let ([a, b, c], limiter) = (tenants(), limiter(|s| s.max_bytes_in_flight = 100));
    let held = limiter.prefetch(&a, Some(60)).unwrap();
    let mut demand = waiting(limiter.demand(&b, Some(100)));
    assert!(limiter.prefetch(&c, Some(1)).is_err());
    drop(held);
    assert!(limiter.prefetch(&c, Some(1)).is_err());
    assert!(poll(&mut demand).unwrap().is_ok());
}

#[test]
fn a_fetch_larger_than_the_budget_runs_alone_and_never_as_prefetch() {
    let ([a, ..], limiter) = (tenants(), limiter(|s| s.max_bytes_in_flight = 100));
    let refusal = limiter.prefetch(&a, Some(101)).err().unwrap();
    assert_eq!(refusal.limit().observed, 101);
    let _alone = at_once(limiter.demand(&a, Some(1 << 40))).unwrap();
    drop(waiting(limiter.demand(&a, Some(1))));
}

#[test]
fn a_cancelled_waiter_gives_back_all_it_had_taken() {
    let [a, b, _] = tenants();
    let limiter = limiter(|s| (s.max_remote_fetches, s.max_bytes_in_flight) = (2, 100));
    let _held = at_once(limiter.demand(&a, Some(60))).unwrap();
    drop(waiting(limiter.demand(&b, Some(50))));
    assert_eq!(limiter.counters().queued, 0);
    assert!(limiter.prefetch(&b, Some(40)).is_ok());
}

#[test]
fn a_full_queue_refuses_its_owner_and_makes_room_for_another_tenant() {
    let [a, b, _] = tenants();
    let limiter = limiter(|s| {
        s.max_remote_fetches = 1;
        s.max_remote_fetches_per_tenant = 1;
        s.max_queued_misses = 3;
    });
    let held = at_once(limiter.demand(&a, None)).unwrap();
    let mut scan = [(); 3].map(|()| waiting(limiter.demand(&a, None)));
    let full = Refusal::Saturated(Limit {
        key: "cache.max_queued_misses",
        value: 3,
        observed: 4,
    });
    assert_eq!(at_once(limiter.demand(&a, None)).err(), Some(full));

    let mut other = waiting(limiter.demand(&b, None));
    assert_eq!(poll(&mut scan[2]).unwrap().err(), Some(full));
    assert_eq!(at_once(limiter.demand(&b, None)).err(), Some(full));
    let counters = limiter.counters();
    assert_eq!((counters.queued, counters.queued_refused), (3, 3));

    drop(held);
    assert!(poll(&mut scan[0]).is_none());
    assert!(poll(&mut other).unwrap().is_ok());
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_per_tenant_and_charges_nothing_for_a_cancelled_wait() {
    let [a, b, _] = tenants();
    let limiter = limiter(|s| s.max_fetch_bytes_per_second_per_tenant = 1000);
    let start = Instant::now();
    for _ in 0..12 {
        drop(limiter.demand(&a, Some(500)).await.unwrap());
        drop(at_once(limiter.demand(&b, Some(1))).unwrap());
    }
    assert_eq!(start.elapsed(), Duration::from_secs(5));
    drop(waiting(limiter.demand(&a, Some(1000))));
    advance(Duration::from_secs(1)).await;
    drop(at_once(limiter.demand(&a, Some(3000))).unwrap());

    // A new tenant makes the limiter drop idle tenants, but not one with an overdrawn bucket.
    drop(limiter.prefetch(&tenants()[2], Some(1)).unwrap());
    drop(limiter.demand(&a, Some(1000)).await.unwrap());
    assert_eq!(start.elapsed(), Duration::from_secs(9));
}

#[test]
fn pauses_grow_to_two_seconds() {
    let pauses = Vec::from_iter(BACKOFF.build().take(12).map(|pause| pause.as_millis()));
    let is_in_range = (10..=21).contains(&pauses[0]) && (1000..=2001).contains(&pauses[11]);
    assert!(is_in_range, "{pauses:?}");
}

#[test]
fn a_flight_passes_from_a_cancelled_leader_and_its_result_is_not_kept() {
    let flights = SingleFlight::<u8, u8>::default();
    let participants = [(); 4].map(|()| flights.join(0));
    let is_first = participants
        .each_ref()
        .map(|participant| participant.is_first);
    assert_eq!(is_first, [true, false, false, false]);
    let answer = |value| async move { Ok::<u8, ()>(value) };
    let leader = waiting(participants[0].share(std::future::pending::<Result<u8, ()>>()));
    let [quitter, mut next_leader, mut follower] =
        [1, 2, 3].map(|n| waiting(participants[usize::from(n)].share(answer(n))));
    drop((quitter, leader));
    assert_eq!(poll(&mut next_leader), Some(Ok(2)));
    assert_eq!(poll(&mut follower), Some(Ok(2)));
    drop(flights.join(0));
    assert_eq!(at_once(flights.join(0).share(answer(9))), Ok(9));
}
