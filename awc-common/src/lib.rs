//! What the eBPF probes and the daemon exchange through maps.
//!
//! The daemon embeds the probes, so both sides always come from one build. Nothing here is a stable
//! interface or a stored format, so the crate is hidden from the documentation.
#![no_std]
#![doc(hidden)]

mod account;
mod device;
mod field;
mod maps;

pub use account::*;
pub use device::{DEVICE_SETS, Device, DeviceSet, Filesystem, device_set};
pub use field::Field;
pub use maps::*;
