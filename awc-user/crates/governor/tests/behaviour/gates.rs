//! The order of the gates, the reserve, the memory budget and the settings.

use std::time::Duration;

use awc_governor::Reserve;

use super::*;

#[tokio::test(start_paused = true)]
async fn gates_refuse_in_order_and_a_refusal_takes_nothing() {
    let governor = governor(8);
    let mut held = hold(&governor, WRITE.memory(100), 7);
    let big = WRITE.memory(500);
    assert_eq!(facts(governor.try_admit(big)), (Gate::Memory, BUDGET, 1200));
    let waiter = Waiter::park(&governor, CHEAP.memory(500));
    assert_eq!(facts(governor.try_admit(big)), (Gate::Lane, 7, 7));
    held.extend(hold(&governor, CHEAP, 1));
    assert_eq!(facts(governor.try_admit(big)), (Gate::Concurrency, 8, 8));

    let now = governor.snapshot();
    assert_eq!((now.running, now.memory_bytes), (8, 700));
    let once_each = [(Gate::Concurrency, 1), (Gate::Lane, 1), (Gate::Memory, 1)];
    assert_eq!(sheds(&governor), once_each);
    drop((held, waiter));
    assert_idle(&governor);
}

#[test]
fn a_refusal_reads_as_its_limit_and_the_fix() {
    let governor = governor(1);
    let _held = hold(&governor, WRITE, 1);
    assert_eq!(
        governor.try_admit(WRITE).unwrap_err().to_string(),
        "refused at the concurrency gate: limit 1, observed 1; retry later or raise max_concurrency"
    );
}

#[test]
fn a_claim_is_three_words() {
    assert!(size_of::<Claim<'_>>() <= 24);
}

#[test]
fn a_panic_releases_its_permit() {
    let governor = governor(1);
    let permit = governor.try_admit(WRITE.memory(5)).unwrap().into_owned();
    assert_eq!(governor.snapshot().running, 1);
    let thread = std::thread::spawn(move || {
        permit.grow(5);
        panic!("the operation failed");
    });
    assert!(thread.join().is_err());
    assert_idle(&governor);
}

#[tokio::test(start_paused = true)]
async fn reserve_refusals_go_to_the_callers_counter_alone() {
    let (governor, reserve) = (governor(5), Reserve::new(2));
    let tenant = WRITE.leaving(&reserve);
    let _held = hold(&governor, tenant, 3);
    assert_eq!(facts(governor.try_admit(tenant)), (Gate::Reserve, 3, 3));
    assert_eq!(facts(governor.admit(tenant).await), (Gate::Reserve, 3, 3));
    assert_eq!(reserve.refusals(), 2);
    assert_eq!(sheds(&governor), []);
    let _operator = hold(&governor, WRITE, 2);
    assert_eq!(facts(governor.try_admit(WRITE)), (Gate::Concurrency, 5, 5));
}

#[tokio::test(start_paused = true)]
async fn tenants_parked_for_memory_hold_back_no_reserved_slot() {
    let (governor, reserve) = (governor(32), Reserve::new(2));
    let _held = hold(&governor, WRITE.memory(34).leaving(&reserve), 29);
    let _parked = Waiter::many(&governor, READ.memory(100).leaving(&reserve), 8);
    assert_eq!(hold(&governor, WRITE, 2).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_can_never_fit_does_not_park() {
    let (governor, everything) = (governor(4), Reserve::new(4));
    for (claim, gate) in [
        (WRITE.memory(BUDGET + 1), Gate::Memory),
        (WRITE.leaving(&everything), Gate::Reserve),
    ] {
        let refusal = governor.admit(claim).await.unwrap_err();
        assert_eq!((refusal.gate(), refusal.is_permanent()), (gate, true));
    }
    assert_eq!(governor.snapshot().parked, 0);
    assert!(governor.try_admit(WRITE.memory(BUDGET)).is_ok());
}

#[tokio::test(start_paused = true)]
async fn growth_overdraws_blocks_claims_and_is_returned() {
    let governor = governor(4);
    let transfer = governor.try_admit(WRITE.memory(100)).unwrap();
    transfer.grow(900);
    assert_eq!(governor.snapshot().overdrafts, 0);
    transfer.grow(200);
    let transfer = transfer.into_owned();
    transfer.grow(50);
    let now = governor.snapshot();
    assert_eq!(now.memory_bytes, 1250);
    assert_eq!(now.overdrawn_bytes, 250);
    assert_eq!(now.overdrafts, 1);
    let refused = facts(governor.try_admit(READ.memory(1)));
    assert_eq!(refused, (Gate::Memory, BUDGET, 1251));
    assert!(governor.try_admit(CHEAP).is_ok(), "it claims no memory");

    let mut waiter = Waiter::park(&governor, READ.memory(BUDGET));
    transfer.grow(u64::MAX);
    drop(transfer);
    assert!(waiter.admitted().is_some());
    assert_idle(&governor);
}

#[tokio::test(start_paused = true)]
async fn a_permit_that_leaves_its_slot_keeps_its_memory() {
    let governor = governor(1);
    let mut transfer = governor.try_admit(WRITE.tenant(ALICE).memory(100)).unwrap();
    let mut for_a_slot = Waiter::park(&governor, READ);
    transfer.leave_slot();
    assert!(for_a_slot.admitted().is_some());
    transfer.grow(50);
    let transfer = transfer.into_owned();
    assert_eq!(governor.snapshot().memory_bytes, 150);

    let mut for_memory = Waiter::park(&governor, READ.memory(BUDGET));
    drop(transfer);
    assert!(for_memory.admitted().is_some());
    assert_idle(&governor);
}

#[test]
fn the_largest_ceiling_is_exact() {
    let (governor, reserve) = (governor(32_767), Reserve::new(1));
    let mut held = hold(&governor, WRITE.tenant(ALICE).leaving(&reserve), 32_766);
    held.extend(hold(&governor, WRITE, 1));
    let refused = facts(governor.try_admit(CHEAP));
    assert_eq!(refused, (Gate::Concurrency, 32_767, 32_767));
    drop(held);
    assert_idle(&governor);
}

#[test]
fn bad_settings_are_refused_by_name() {
    let refused = |change: fn(&mut Settings)| {
        let mut settings = Settings::default();
        change(&mut settings);
        Governor::new(settings).unwrap_err()
    };
    let refusal = refused(|s| s.min_concurrency = Some(101)).to_string();
    assert_eq!(
        refusal,
        "min_concurrency is 101, but must be from 1 to 100 (max_concurrency)"
    );
    for (error, key) in [
        (refused(|s| s.max_concurrency = 0), "max_concurrency"),
        (refused(|s| s.max_concurrency = 32_768), "max_concurrency"),
        (refused(|s| s.min_concurrency = Some(0)), "min_concurrency"),
        (refused(|s| s.max_waiters = 16_385), "max_waiters"),
        (refused(|s| s.max_waiters = 255), "max_waiters_per_tenant"),
        (
            refused(|s| s.memory_budget_bytes = 0),
            "memory_budget_bytes",
        ),
        (refused(|s| s.interval = Duration::ZERO), "interval"),
        (
            refused(|s| s.park_deadline = Duration::MAX),
            "park_deadline",
        ),
    ] {
        assert_eq!(error.key(), key);
    }
}
