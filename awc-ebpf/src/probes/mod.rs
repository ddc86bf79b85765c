//! The programs, one probe to a file.

mod allocation;
mod block_io;
mod block_latency;
mod cgroup_removal;
mod dirty_pages;
mod io_wait;
mod peek;
