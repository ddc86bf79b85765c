//! The parked claims, oldest first, in memory that is allocated up front. A waiter is given its
//! slot before it is woken, so a newcomer cannot get ahead of it and no waiter has to retry.

use std::task::Waker;

use tokio::time::Instant;

use crate::{
    Claim, Gate, Refusal, Settings, Snapshot,
    claim::Demand,
    controller::Controller,
    gates::{Gates, HeldBack, Waiting},
    usage::Usage,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

pub(crate) struct Waiter {
    ticket: Ticket,
    demand: Demand,
    since: Instant,
    /// The slots given to later claims while this waiter was the oldest one at the lane gate.
    overtaken: u32,
    /// `Ok` once the waiter holds what it claimed. Until then, the refusal that last blocked it.
    pub(crate) verdict: Result<(), Refusal>,
    pub(crate) waker: Option<Waker>,
}

pub(crate) struct Queue {
    /// Sorted by ticket. An admitted waiter stays until its future collects it.
    waiters: Vec<Waiter>,
    /// Set on admitting a waiter, and cleared when no admitted one is left to wake.
    wakes_due: bool,
    pub(crate) waiting: Waiting,
    pub(crate) controller: Controller,
    /// Only the counters in this snapshot are kept up to date, and not the gauges.
    pub(crate) counters: Snapshot,
}

impl Queue {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            waiters: Vec::with_capacity(settings.max_waiters as usize),
            wakes_due: false,
            waiting: Waiting::new(),
            controller: Controller::new(settings),
            counters: Snapshot::default(),
        }
    }

    /// Admits a newcomer if there is room once the waiters have had their turn.
    pub(crate) fn admit(&mut self, usage: &Usage, demand: Demand) -> Result<(), Refusal> {
        if demand.bytes > usage.budget {
            return Err(Refusal::new(Gate::Memory, usage.budget, demand.bytes).permanent_if(true));
        }
        let held_back = self.dispatch(usage);
        let gates = Gates {
            usage,
            waiting: &self.waiting,
            limit: self.controller.limit(),
        };
        gates.take(demand, &held_back, false)?;
        self.controller.short_wait(demand.lane);
        self.dispatch(usage);
        Ok(())
    }

    /// Parks a claim that `blocked` has just kept out, if the bounds allow.
    pub(crate) fn park(
        &mut self,
        settings: &Settings,
        demand: Demand,
        blocked: Refusal,
    ) -> Result<Ticket, Refusal> {
        let (most, all) = (settings.max_waiters, self.waiters.len());
        if all >= most as usize {
            return Err(Refusal::new(Gate::Waiters, most, all as u64));
        }
        if let Some(tenant) = demand.tenant {
            let own = self.waiting.by_tenant[tenant.index()];
            let most = settings.max_waiters_per_tenant;
            if u32::from(own) >= most {
                return Err(Refusal::new(Gate::TenantWaiters, most, own));
            }
        }
        self.counters.parked += 1;
        let ticket = Ticket(self.counters.parked);
        self.waiting.add(demand);
        self.waiters.push(Waiter {
            ticket,
            demand,
            since: Instant::now(),
            overtaken: 0,
            verdict: Err(blocked),
            waker: None,
        });
        Ok(ticket)
    }

    /// Admits waiters until none passes the gates. Returns what is held back for the rest.
    pub(crate) fn dispatch(&mut self, usage: &Usage) -> HeldBack {
        loop {
            match self.admit_oldest(usage) {
                Ok(index) => {
                    self.wakes_due = true;
                    self.end_wait(index, true);
                }
                Err(held_back) => return held_back,
            }
        }
    }

    fn admit_oldest(&mut self, usage: &Usage) -> Result<usize, HeldBack> {
        if self.waiting.total() == 0 {
            return Err(HeldBack::default());
        }
        let gates = Gates {
            usage,
            waiting: &self.waiting,
            limit: self.controller.limit(),
        };
        let parked = self.waiters.iter().filter(|waiter| waiter.verdict.is_err());
        let mut held_back = gates.held_back_for(parked.map(|waiter| waiter.demand));
        let mut first_at_lane_gate: Option<&mut u32> = None;
        for (index, waiter) in self.waiters.iter_mut().enumerate() {
            if waiter.verdict.is_ok() {
                continue;
            }
            // Floors can cover all that a large reserve or a small share leaves. Letting one
            // waiter through in every `limit` keeps the other lanes moving even then.
            let overdue = waiter.overtaken >= gates.limit;
            waiter.verdict = gates.take(waiter.demand, &held_back, overdue);
            match waiter.verdict.map_err(|refusal| refusal.gate()) {
                Ok(()) => {
                    if let Some(overtaken) = first_at_lane_gate {
                        *overtaken += 1;
                    }
                    return Ok(index);
                }
                Err(Gate::Lane) if first_at_lane_gate.is_none() => {
                    first_at_lane_gate = Some(&mut waiter.overtaken);
                }
                Err(Gate::Memory) if held_back.bytes == 0 => held_back.bytes = waiter.demand.bytes,
                Err(_) => {}
            }
        }
        Err(held_back)
    }

    fn end_wait(&mut self, index: usize, is_sample: bool) {
        let Waiter { demand, since, .. } = self.waiters[index];
        self.waiting.remove(demand);
        if is_sample {
            let now = Instant::now();
            self.controller.waited(demand.lane, now - since, now);
        }
        if self.waiting.by_lane[demand.lane as usize] == 0 {
            self.controller.queue_drained(demand.lane);
        }
    }

    pub(crate) fn waiter(&mut self, ticket: Ticket) -> &mut Waiter {
        let index = self.index(ticket);
        &mut self.waiters[index]
    }

    /// Removes a waiter. The controller is told of a wait that `expired`, but not of a cancelled
    /// one.
    pub(crate) fn remove(&mut self, ticket: Ticket, expired: bool) -> Waiter {
        let index = self.index(ticket);
        if self.waiters[index].verdict.is_err() {
            self.end_wait(index, expired);
        }
        self.waiters.remove(index)
    }

    /// A ticket has one owner, which removes it once, so the search always finds the ticket.
    fn index(&self, ticket: Ticket) -> usize {
        self.waiters
            .partition_point(|waiter| waiter.ticket < ticket)
    }

    /// Moves the wakers of admitted waiters into `batch`. Returns whether more may be left.
    pub(crate) fn take_wakers(&mut self, batch: &mut [Option<Waker>]) -> bool {
        if self.wakes_due {
            let admitted = self.waiters.iter_mut().filter(|w| w.verdict.is_ok());
            let mut wakers = admitted.filter_map(|waiter| waiter.waker.take());
            batch.fill_with(|| wakers.next());
            self.wakes_due = batch.iter().all(Option::is_some);
        }
        self.wakes_due
    }

    pub(crate) fn count_refusal(&mut self, claim: Claim<'_>, refusal: Refusal) {
        match refusal.gate() {
            Gate::Reserve => claim.count_reserve_refusal(),
            gate => self.counters.sheds[gate as usize] += 1,
        }
    }
}
