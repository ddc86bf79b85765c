//! Tests installing, running, upgrading and purging the Debian package under a real systemd.

mod host;
mod machine;
