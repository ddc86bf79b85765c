//! The governor through its public API. Clocks are paused, so no test depends on the machine's speed.

#![cfg(test)]

mod fairness;
mod gates;
mod limit;
mod parking;

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
};

use awc_governor::{Claim, Gate, Governor, Lane, Permit, Refusal, Settings, TenantKey};

const CHEAP: Claim<'static> = Claim::new(Lane::Cheap);
const READ: Claim<'static> = Claim::new(Lane::Read);
const WRITE: Claim<'static> = Claim::new(Lane::Write);
const ALICE: TenantKey = TenantKey::new(1);
const BOB: TenantKey = TenantKey::new(2);
const BUDGET: u64 = 1000;

fn governor_with(slots: u32, change: impl FnOnce(&mut Settings)) -> Governor {
    let mut settings = Settings::default();
    settings.max_concurrency = slots;
    settings.memory_budget_bytes = BUDGET;
    change(&mut settings);
    Governor::new(settings).unwrap()
}

fn governor(slots: u32) -> Governor {
    governor_with(slots, |_| {})
}

fn hold<'g>(governor: &'g Governor, claim: Claim<'_>, count: usize) -> Vec<Permit<'g>> {
    let permits = (0..count).map(|_| governor.try_admit(claim).unwrap());
    permits.collect()
}

fn facts(result: Result<Permit<'_>, Refusal>) -> (Gate, u64, u64) {
    let refusal = result.unwrap_err();
    (refusal.gate(), refusal.limit(), refusal.observed())
}

fn sheds(governor: &Governor) -> Vec<(Gate, u64)> {
    let snapshot = governor.snapshot();
    let counts = Gate::ALL.iter().map(|&gate| (gate, snapshot.sheds(gate)));
    counts.filter(|&(_, count)| count > 0).collect()
}

fn assert_idle(governor: &Governor) {
    let now = governor.snapshot();
    assert_eq!((now.running, now.waiting, now.memory_bytes), (0, 0, 0));
    for tenant in [ALICE, BOB] {
        assert_eq!(governor.tenant_load(tenant), awc_governor::Load::default());
    }
}

/// A parked call to `admit`, polled by hand.
struct Waiter<'g>(Pin<Box<dyn Future<Output = Result<Permit<'g>, Refusal>> + 'g>>);

impl<'g> Waiter<'g> {
    fn park(governor: &'g Governor, claim: Claim<'g>) -> Self {
        let mut waiter = Self(Box::pin(governor.admit(claim)));
        assert!(waiter.admitted().is_none(), "the claim did not park");
        waiter
    }

    fn many(governor: &'g Governor, claim: Claim<'g>, count: usize) -> Vec<Self> {
        (0..count).map(|_| Self::park(governor, claim)).collect()
    }

    fn admitted(&mut self) -> Option<Permit<'g>> {
        let mut context = Context::from_waker(Waker::noop());
        match self.0.as_mut().poll(&mut context) {
            Poll::Ready(result) => Some(result.unwrap()),
            Poll::Pending => None,
        }
    }
}
