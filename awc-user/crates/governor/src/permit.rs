//! The guard for an admitted operation. Dropping it is the only way to release what was claimed.

use std::{
    borrow::Cow,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Governor, claim::Demand};

/// A slot and its memory, held until this is dropped.
#[derive(Debug)]
#[must_use = "dropping a permit releases its slot"]
pub struct Permit<'g> {
    governor: Cow<'g, Governor>,
    /// `None` once the demand has moved to an owned permit, or the permit has left its slot.
    demand: Option<Demand>,
    grown: AtomicU64,
}

impl<'g> Permit<'g> {
    /// Guards a demand whose slot and memory have already been taken.
    #[inline]
    pub(crate) fn new(governor: &'g Governor, demand: Demand) -> Self {
        Self {
            governor: Cow::Borrowed(governor),
            demand: Some(demand),
            grown: AtomicU64::new(0),
        }
    }

    /// Charges `bytes` more to the memory budget until the permit is dropped. This never fails.
    /// While the budget is overdrawn, no claim for memory is admitted.
    pub fn grow(&self, bytes: u64) {
        let charged = self.governor.usage().grow(bytes);
        self.grown.fetch_add(charged, Relaxed);
    }

    /// Gives up the slot and keeps the memory, which can still grow. Use it for a long transfer
    /// that something else bounds, which would otherwise hold a slot for as long as its peer takes.
    pub fn leave_slot(&mut self) {
        if let Some(mut demand) = self.demand.take() {
            *self.grown.get_mut() += std::mem::take(&mut demand.bytes);
            self.governor.release(demand);
        }
    }

    /// Ends the borrow of the governor, so that the permit can move into a task or a response body.
    /// This does not allocate.
    #[inline]
    pub fn into_owned(mut self) -> Permit<'static> {
        Permit {
            governor: Cow::Owned(Governor::clone(&self.governor)),
            demand: self.demand.take(),
            grown: std::mem::take(&mut self.grown),
        }
    }
}

impl Drop for Permit<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut demand) = self.demand {
            // Both are part of the total bytes in use, so their sum cannot overflow.
            demand.bytes += *self.grown.get_mut();
            self.governor.release(demand);
        } else if *self.grown.get_mut() > 0 {
            self.governor.release_memory(*self.grown.get_mut());
        }
    }
}
