//! What `docs/compatibility.md` promises: nothing that was released goes away, all that a release
//! stored opens whole, and an upgrade keeps mounts alive.

mod host;
