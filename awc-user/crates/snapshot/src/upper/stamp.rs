//! Detects that an inode is unchanged from its size and its ctime, which no process can set.

use std::{thread, time::Duration};

use nix::time::ClockId;
use rustix::fs::Stat;
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{I64, U64},
};

const SECOND: i64 = 1_000_000_000;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(super) struct ChangeStamp {
    pub inode: U64,
    ctime: I64,
    /// One long write sets the ctime as it begins, and the size as it goes.
    size: I64,
}

/// A reading of the coarse clock. No later change gets an earlier ctime, except by rounding.
#[derive(Clone, Copy)]
pub(super) struct Tick(i64);

impl ChangeStamp {
    pub(super) fn of(status: &Stat) -> Self {
        let nanos = i64::try_from(status.st_ctime_nsec).unwrap_or(0);
        Self {
            inode: status.st_ino.into(),
            ctime: (status.st_ctime.saturating_mul(SECOND).saturating_add(nanos)).into(),
            size: status.st_size.into(),
        }
    }

    /// Whether every change after `tick` gives another stamp. A change within the same tick need
    /// not.
    pub(super) fn is_before(self, tick: Tick) -> bool {
        let ctime = self.ctime.get();
        // Some filesystems keep whole seconds.
        let rounding = if ctime % SECOND == 0 { SECOND } else { 1 };
        ctime.saturating_add(rounding) <= tick.0
    }

    /// Whether the inode changed since `tick`. A future ctime predates a clock step, so it does not
    /// count.
    pub(super) fn is_since(self, tick: Tick) -> bool {
        let ctime = self.ctime.get();
        !self.is_before(tick) && ctime <= read(ClockId::CLOCK_REALTIME)
    }
}

impl Tick {
    pub(super) fn now() -> Self {
        Self(read(ClockId::CLOCK_REALTIME_COARSE))
    }

    /// Waits some milliseconds for a tick that is later than all changes so far.
    pub(super) fn next() -> Self {
        let called = read(ClockId::CLOCK_REALTIME);
        while Self::now().0 <= called && read(ClockId::CLOCK_REALTIME) >= called {
            thread::sleep(Duration::from_micros(250));
        }
        Self::now()
    }
}

fn read(clock: ClockId) -> i64 {
    let time = clock.now().expect("Linux has both clocks");
    time.tv_sec().saturating_mul(SECOND) + time.tv_nsec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_within_the_tick_or_its_second_is_not_trusted() {
        let at = |ctime: i64| ChangeStamp {
            inode: 1.into(),
            ctime: ctime.into(),
            size: 0.into(),
        };
        let tick = Tick(5 * SECOND + 8);
        assert!(at(5 * SECOND + 7).is_before(tick));
        assert!(!at(5 * SECOND + 8).is_before(tick));
        assert!(!at(5 * SECOND).is_before(tick));
        assert!(at(4 * SECOND).is_before(tick));
    }

    #[test]
    fn a_file_that_grows_within_one_write_has_another_stamp() {
        let mut status = rustix::fs::stat("/").unwrap();
        let during = ChangeStamp::of(&status);
        status.st_size += 1;
        assert_ne!(ChangeStamp::of(&status), during);
    }
}
