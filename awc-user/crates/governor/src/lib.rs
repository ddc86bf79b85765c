#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod claim;
mod controller;
mod gates;
mod governor;
#[cfg(test)]
mod model;
mod parked;
mod permit;
mod queue;
mod refusal;
mod settings;
mod snapshot;
mod sync;
mod usage;

pub use claim::{Claim, Lane, Reserve, TenantKey};
pub use governor::Governor;
pub use permit::Permit;
pub use refusal::{Gate, Refusal};
pub use settings::{Settings, SettingsError};
pub use snapshot::{Load, Snapshot};
