//! The kernel's interfaces, one to a module. All of the daemon's `unsafe` is here.
#![allow(unsafe_code)]

pub(crate) mod apart;
pub(crate) mod block;
pub(crate) mod bpf;
pub(crate) mod cgroup;
pub(crate) mod fuse;
pub(crate) mod fuse_client;
pub(crate) mod inode;
pub(crate) mod memory;
#[cfg(test)]
pub(crate) mod meter;
pub(crate) mod mounts;
pub(crate) mod overlay;
pub(crate) mod peer;
pub(crate) mod process;
pub(crate) mod project;
pub(crate) mod psi;
pub(crate) mod seccomp;
pub(crate) mod space;
pub(crate) mod systemd;
pub(crate) mod task;
pub(crate) mod tree;
pub(crate) mod unmount;
pub(crate) mod writeback;
