//! The test's environment: whether the test can run here, and how long it waits for a condition.

use std::io::{self, Write};
use std::time::{Duration, Instant};
use std::{env, thread};

/// Whether this is a guest of `cargo xtask vm-test`, where everything is many times slower.
pub fn in_guest() -> bool {
    env::var_os("AWC_TEST_GUEST").is_some()
}

/// Says that the calling test cannot run here. In CI and in the guest that is a failure.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(
        env::var_os("CI").is_none() && !in_guest(),
        "a test may not be skipped when CI is set, or in the guest: {reason}"
    );
    let test = thread::current().name().unwrap_or("test").to_owned();
    // Not eprintln!, which the harness hides for a test that passes.
    writeln!(io::stderr(), "SKIPPED {test}: {reason}").ok();
}

/// Whether this is root; if not, the test is reported as skipped and should return.
#[must_use]
#[track_caller]
pub fn require_root() -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("needs root; run `cargo xtask test`");
    }
    is_root
}

/// How long to wait for something that should take a few seconds at most.
pub fn test_timeout() -> Duration {
    Duration::from_secs(if in_guest() { 180 } else { 60 })
}

/// Polls until `condition` holds, and fails the test after [`test_timeout`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

/// Like [`eventually`], returning the value that was waited for.
#[track_caller]
pub fn eventually_some<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match poll(test_timeout(), attempt) {
        Some(value) => value,
        None => panic!(
            "timed out after {:?} while waiting until {what}",
            test_timeout()
        ),
    }
}

/// Polls until `attempt` gives a value or `limit` has passed. It never panics, so `drop` may use
/// it.
pub(crate) fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(2);
    loop {
        let is_last = Instant::now() >= deadline;
        let value = attempt();
        if value.is_some() || is_last {
            return value;
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
