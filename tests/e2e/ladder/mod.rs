//! Free space and inodes move a volume's level. Each daemon here ignores stall.

mod levels;
mod readings;
