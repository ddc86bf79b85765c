//! Tests that I/O is charged to the cgroup that caused it, and agrees with the kernel's own counts.

mod departed;
mod growth;
mod guest;
mod hot_files;
mod totals;
mod write_paths;
