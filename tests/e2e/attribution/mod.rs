//! Bytes are charged to the cgroup that caused them, and agree with the kernel's own counts.

mod departed;
mod guest;
mod hot_files;
mod totals;
mod write_paths;
