//! What the daemon tells systemd. Without a service manager it says nothing.

use sd_notify::{NotifyState, notify, watchdog_enabled};
use tokio::time::sleep;

/// The watchdog is fed from the thread that accepts connections, which waits for no disk. So it fires
/// when the daemon is stuck, and not when a volume is.
pub(super) fn ready() {
    send(NotifyState::Ready);
    if let Some(limit) = watchdog_enabled() {
        tokio::spawn(async move {
            loop {
                send(NotifyState::Watchdog);
                sleep(limit / 2).await;
            }
        });
    }
}

pub(super) fn stopping() {
    send(NotifyState::Stopping);
}

fn send(state: NotifyState<'_>) {
    if let Err(error) = notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}
