//! A claim's place in the queue. The claim leaves exactly once: admitted, expired or dropped.
//! Wakers are cloned and dropped outside the lock, because either may run the executor's code.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use crate::{Claim, Governor, Permit, Refusal, queue::Ticket};

/// Resolves once the claim is admitted. The caller must then make its [`Permit`].
pub(crate) struct Parked<'a> {
    governor: &'a Governor,
    claim: Claim<'a>,
    ticket: Option<Ticket>,
}

impl<'a> Parked<'a> {
    /// Checks and parks the claim under one lock, so that no release falls between the two.
    #[cold]
    pub(crate) fn unless_admitted(
        governor: &'a Governor,
        claim: Claim<'a>,
    ) -> Result<Option<Self>, Refusal> {
        let demand = claim.demand();
        let ticket = governor.with_queue(|queue, usage| {
            let ticket = match queue.admit(usage, demand) {
                Ok(()) => return Ok(None),
                Err(refusal) if refusal.is_permanent() => Err(refusal),
                Err(blocked) => queue.park(governor.settings(), demand, blocked),
            };
            let ticket = ticket.inspect_err(|&refusal| queue.count_refusal(claim, refusal))?;
            // A new waiting tenant shrinks the others' shares, and so what their lanes hold back.
            queue.dispatch(usage);
            Ok(Some(ticket))
        })?;
        Ok(ticket.map(|ticket| Self {
            governor,
            claim,
            ticket: Some(ticket),
        }))
    }

    /// Leaves the queue at the deadline. `Ok` means that the claim was admitted at the last moment.
    pub(crate) fn expire(mut self) -> Result<(), Refusal> {
        self.leave(true).unwrap_or(Ok(()))
    }

    /// Returns the claim's verdict, or `None` if it has already left.
    fn leave(&mut self, expired: bool) -> Option<Result<(), Refusal>> {
        let ticket = self.ticket.take()?;
        let waiter = self.governor.with_queue(|queue, usage| {
            let waiter = queue.remove(ticket, expired);
            match waiter.verdict {
                _ if !expired => queue.counters.cancelled += 1,
                Err(refusal) => queue.count_refusal(self.claim, refusal),
                Ok(()) => {}
            }
            // Whatever this waiter held back is free now.
            queue.dispatch(usage);
            waiter
        });
        Some(waiter.verdict)
    }
}

impl Future for Parked<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(ticket) = self.ticket else {
            return Poll::Ready(());
        };
        let mut waker = Some(cx.waker().clone());
        let mut queue = self.governor.lock();
        let waiter = queue.waiter(ticket);
        if waiter.verdict.is_err() {
            std::mem::swap(&mut waiter.waker, &mut waker);
            drop(queue);
            return Poll::Pending;
        }
        let _admitted = queue.remove(ticket, false);
        drop(queue);
        self.ticket = None;
        Poll::Ready(())
    }
}

impl Drop for Parked<'_> {
    fn drop(&mut self) {
        if self.leave(false) == Some(Ok(())) {
            drop(Permit::new(self.governor, self.claim.demand()));
        }
    }
}
