//! The half of the daemon that protects disks. [`observe`] measures who writes and what stalls,
//! [`pressure`] gives each volume a level, and [`containment`] stops the tenant that fills one.

pub(crate) mod containment;
pub(crate) mod observe;
pub(crate) mod pressure;
