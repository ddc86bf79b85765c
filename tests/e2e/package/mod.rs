//! The Debian package, through its whole life under a real systemd.

mod host;
mod machine;
