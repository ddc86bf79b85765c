//! Replays the classic incidents of a filling disk, with real programs, on ext4, XFS and btrfs. The
//! daemon must name the right culprit, and stop only that one.

mod host;
