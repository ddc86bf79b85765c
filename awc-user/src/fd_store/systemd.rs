//! systemd's file descriptor store. Without a service manager, these functions do nothing.

use std::{env, fs::File, io, os::fd::AsFd};

use sd_notify::{NotifyState, notify, notify_with_fds};

/// How many descriptors systemd will store. Before version 254 it does not say, which counts as 0.
pub(super) fn capacity() -> usize {
    let stated = env::var_os("NOTIFY_SOCKET").and(env::var("FDSTORE").ok());
    stated.and_then(|most| most.parse().ok()).unwrap_or(0)
}

pub(super) fn keep(name: &str, file: &File) {
    // Polling a connection would wake systemd at every request.
    let unpolled = NotifyState::Custom("FDPOLL=0");
    let message = [NotifyState::FdStore, NotifyState::FdName(name), unpolled];
    report(notify_with_fds(&message, &[file.as_fd()]));
}

pub(super) fn release(name: &str) {
    let message = [NotifyState::FdStoreRemove, NotifyState::FdName(name)];
    report(notify(&message));
}

fn report(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::error!(%error, "cannot reach systemd's descriptor store");
    }
}
