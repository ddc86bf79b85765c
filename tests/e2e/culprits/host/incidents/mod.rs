//! Replays the classic incidents of a filling disk, with real programs, on ext4, XFS and btrfs. The
//! daemon must name the right culprit, and stop only that one.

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
