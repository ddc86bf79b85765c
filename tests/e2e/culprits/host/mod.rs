//! The incidents, which are too heavy for the QEMU guest.

mod blame;
mod container;
mod container_logs;
mod deleted_logs;
mod forecast;
mod ordinary_work;
mod policies;
mod server;
mod upper_limits;
mod warnings;
