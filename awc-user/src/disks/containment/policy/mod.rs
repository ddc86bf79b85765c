//! Who must stop, and when they may go on: pure functions of readings and a time.
//!
//! Bytes and inodes follow the same rules, so each rule is written for one number.

mod estimate;
mod share;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

pub(crate) use self::share::PROMISED_FOR;
pub(super) use self::{
    estimate::{Estimate, Pace, Urge},
    share::{Share, Step, Zone},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Resource {
    Bytes,
    Inodes,
}

impl Resource {
    pub(crate) const ALL: [Self; 2] = [Self::Bytes, Self::Inodes];

    /// What is too little to act on: deleting files in an overlay can take this much.
    pub(super) fn trifle(self) -> u64 {
        match self {
            Self::Bytes => 1 << 20,
            Self::Inodes => 64,
        }
    }

    /// What `amount` of it spends of the probes' byte budget.
    pub(super) fn cost(self, amount: u64) -> u64 {
        match self {
            Self::Bytes => amount,
            Self::Inodes => amount.saturating_mul(awc_common::INODE_COST),
        }
    }
}

/// A value for each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Both<T> {
    pub bytes: T,
    pub inodes: T,
}

impl<T> Both<T> {
    pub(crate) fn each(mut value: impl FnMut(Resource) -> T) -> Self {
        Self {
            bytes: value(Resource::Bytes),
            inodes: value(Resource::Inodes),
        }
    }
}

impl<T> Index<Resource> for Both<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        match resource {
            Resource::Bytes => &self.bytes,
            Resource::Inodes => &self.inodes,
        }
    }
}

impl<T> IndexMut<Resource> for Both<T> {
    fn index_mut(&mut self, resource: Resource) -> &mut T {
        match resource {
            Resource::Bytes => &mut self.bytes,
            Resource::Inodes => &mut self.inodes,
        }
    }
}

/// What the probes saw a tenant do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Flow {
    pub added: u64,
    pub released: u64,
}

impl Both<Flow> {
    /// `sees_allocation` is whether a probe counts the blocks that this filesystem hands out.
    /// Without one, every direct write is taken to be into new space.
    pub(super) fn count(&mut self, counters: &awc_common::Account, sees_allocation: bool) {
        let at_once = match sees_allocation {
            true => counters.allocated,
            false => counters.direct,
        };
        self.bytes.added += counters.dirtied.saturating_sub(counters.rewritten) + at_once;
        self.bytes.released += counters.released;
        self.inodes.added += counters.inodes_created;
        self.inodes.released += counters.inodes_deleted;
    }
}
