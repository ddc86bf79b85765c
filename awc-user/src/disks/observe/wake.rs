//! Waits on the probes' rings: the wake-ups, and their log.

use std::os::fd::AsFd;

use awc_common::WAKE_ACCOUNTING;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::probes::WakeMaps;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ring {
    Volume(u32),
    Accounting,
}

/// Calls `woken` for each wake-up, for ever.
pub(super) fn listen(mut maps: WakeMaps, mut woken: impl FnMut(Ring)) -> ! {
    loop {
        let rings = [maps.wake_ups.as_fd(), maps.log.as_fd()];
        // A signal may end the wait early, and nothing else can make it fail.
        let _ = poll(
            &mut rings.map(|ring| PollFd::new(ring, PollFlags::POLLIN)),
            PollTimeout::NONE,
        );
        while let Some(message) = maps.wake_ups.next() {
            match message.first_chunk().copied().map(u32::from_ne_bytes) {
                Some(WAKE_ACCOUNTING) => woken(Ring::Accounting),
                Some(volume) => woken(Ring::Volume(volume)),
                None => {}
            }
        }
        maps.log.flush();
    }
}
