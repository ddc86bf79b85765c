//! The half of the daemon that protects disks. [`observe`] measures who writes and what stalls,
//! [`pressure`] gives each volume a level, [`containment`] stops the tenant that is filling a volume,
//! and [`incidents`] records the evidence for `awc explain`.

pub(crate) mod containment;
pub(crate) mod incidents;
pub(crate) mod observe;
pub(crate) mod policies;
pub(crate) mod pressure;
