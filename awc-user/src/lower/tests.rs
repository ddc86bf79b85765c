//! The lower on real mounts.
