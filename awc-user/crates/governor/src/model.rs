//! Loom runs the real admission code through every schedule with up to two preemptions, or as
//! many as `LOOM_MAX_PREEMPTIONS` says. A lost wake-up shows as a deadlock, since no deadline
//! rescues a waiter here.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    task::{Context, Waker},
};

use loom::{future::block_on, thread};

use crate::{
    Claim, Gate, Governor, Lane, Load, Permit, Reserve, Settings, TenantKey, parked::Parked,
};

const TENANTS: [TenantKey; 2] = [TenantKey::new(0), TenantKey::new(1)];
const BUDGET: u64 = 10;

/// Checks `scenario` on a governor of `slots` slots, then that nothing is left held or parked.
fn check(slots: u32, scenario: fn(&Governor)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let governor = Governor::new(Settings {
            max_concurrency: slots,
            memory_budget_bytes: BUDGET,
            max_waiters: 4,
            max_waiters_per_tenant: 4,
            ..Settings::default()
        })
        .unwrap();
        scenario(&governor);
        let end = governor.snapshot();
        assert_eq!((end.running, end.waiting, end.memory_bytes), (0, 0, 0));
        let loads = TENANTS.map(|t| governor.tenant_load(t));
        assert_eq!(loads, [Load::default(); 2]);
        assert!(!governor.usage().slots().is_queued());
    });
}

fn spawn<T: 'static>(
    governor: &Governor,
    run: impl FnOnce(&Governor) -> T + 'static,
) -> thread::JoinHandle<T> {
    let governor = governor.clone();
    thread::spawn(move || run(&governor))
}

fn claim(tenant: usize) -> Claim<'static> {
    Claim::new(Lane::Write).tenant(TENANTS[tenant]).memory(1)
}

fn attempt(governor: &Governor, claim: Claim<'_>) -> Option<Permit<'static>> {
    governor.try_admit(claim).ok().map(Permit::into_owned)
}

/// `Governor::admit` without its timer.
fn admit<'g>(governor: &'g Governor, claim: Claim<'g>) -> Permit<'g> {
    if !governor.take_uncontended(claim.demand())
        && let Some(parked) = Parked::unless_admitted(governor, claim).unwrap()
    {
        block_on(parked);
    }
    Permit::new(governor, claim.demand())
}

fn park<'g>(governor: &'g Governor, claim: Claim<'g>) -> Parked<'g> {
    let mut parked = Parked::unless_admitted(governor, claim).unwrap().unwrap();
    let poll = Pin::new(&mut parked).poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll.is_pending());
    parked
}

/// Races three attempts that keep what they get, and returns their permits.
fn race(governor: &Governor, claim: Claim<'static>) -> Vec<Permit<'static>> {
    let others = [(); 2].map(|()| spawn(governor, move |g| attempt(g, claim)));
    let own = attempt(governor, claim);
    let others = others.map(|thread| thread.join().unwrap());
    others.into_iter().chain([own]).flatten().collect()
}

#[test]
fn racing_claims_fill_the_limit_exactly() {
    check(2, |governor| {
        assert_eq!(race(governor, claim(0)).len(), 2);
        assert_eq!(governor.snapshot().sheds(Gate::Concurrency), 1);
    });
}

#[test]
fn racing_claims_leave_the_reserve() {
    static RESERVE: Reserve = Reserve::new(1);
    check(2, |governor| {
        let admitted = race(governor, claim(0).leaving(&RESERVE));
        assert_eq!(admitted.len(), 1);
        assert!(governor.try_admit(Claim::new(Lane::Cheap)).is_ok());
    });
}

#[test]
fn racing_claims_stay_within_the_budget() {
    check(3, |governor| {
        assert_eq!(race(governor, claim(0).memory(BUDGET)).len(), 1);
    });
}

/// Two threads park as needed for a claim that only one can hold at a time.
fn take_turns(governor: &Governor, bytes: u64) {
    // This atomic is not loom's, so it observes the schedule without adding to it.
    let inside = Arc::new(AtomicU32::new(0));
    let turn = |tenant| {
        let inside = Arc::clone(&inside);
        move |governor: &Governor| {
            let permit = admit(governor, claim(tenant).memory(bytes));
            assert_eq!(inside.fetch_add(1, SeqCst), 0);
            permit.grow(1);
            inside.fetch_sub(1, SeqCst);
        }
    };
    let other = spawn(governor, turn(0));
    turn(1)(governor);
    other.join().unwrap();
}

#[test]
fn a_released_slot_always_reaches_its_waiter() {
    check(1, |governor| take_turns(governor, 1));
}

#[test]
fn released_memory_always_reaches_its_waiter() {
    check(2, |governor| take_turns(governor, BUDGET));
}

#[test]
fn a_waiter_cancelled_during_a_release_passes_its_slot_on() {
    check(1, |governor| {
        let held = attempt(governor, claim(0));
        let cancelled = park(governor, claim(0));
        let next = spawn(governor, |g| drop(admit(g, claim(1))));
        let release = thread::spawn(move || drop(held));
        drop(cancelled);
        next.join().unwrap();
        release.join().unwrap();
        assert_eq!(governor.snapshot().cancelled, 1);
    });
}

#[test]
fn a_deadline_during_a_release_either_admits_or_sheds() {
    check(1, |governor| {
        let held = attempt(governor, claim(0));
        let parked = park(governor, claim(1));
        let release = thread::spawn(move || drop(held));
        let permit = parked
            .expire()
            .map(|()| Permit::new(governor, claim(1).demand()));
        release.join().unwrap();
        let end = governor.snapshot();
        assert_eq!(end.running, u32::from(permit.is_ok()));
        assert_eq!(end.sheds(Gate::Concurrency), u64::from(permit.is_err()));
    });
}

#[test]
fn a_handover_between_tenants_never_touches_the_reserve() {
    static RESERVE: Reserve = Reserve::new(1);
    check(2, |governor| {
        let held = attempt(governor, claim(0).leaving(&RESERVE));
        let next = spawn(governor, |g| {
            admit(g, claim(1).leaving(&RESERVE)).into_owned()
        });
        let release = thread::spawn(move || drop(held));
        assert!(governor.try_admit(Claim::new(Lane::Cheap)).is_ok());
        release.join().unwrap();
        drop(next.join().unwrap());
    });
}
