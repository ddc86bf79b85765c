//! Tests the promises of `docs/restarts.md`. `filesystem/failures.rs` tests the requests that are
//! in flight when the daemon is stopped or killed.

mod host;
mod work;

use crate::workspaces::rig::Rig;
use awc_tests::{Daemon, DaemonBuilder, MIB, Sandbox, eventually};
use nix::sys::signal::Signal;
use work::Work;

/// Configures a cache so small that every restarted daemon has to fetch from the store.
fn with_tiny_cache() -> DaemonBuilder {
    Daemon::builder().config(&format!("cache.max_bytes = {MIB}"))
}

/// Waits until this daemon is fetching from the store, so that stopping it interrupts cold reads.
fn wait_for_cold_reads(rig: &Rig<'_>) {
    let fetched = || (rig.daemon.scrape()).sum("awc_cache_fetched_bytes_total", &[]);
    eventually("this daemon has fetched", || fetched() > 0.0);
}

#[test]
fn cold_reads_go_on_through_a_kill_and_a_stop() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::start(&sandbox, with_tiny_cache(), "");
    let work = Work::start(&rig, &[work::CHECKSUMS]);
    for signal in [Signal::SIGKILL, Signal::SIGTERM] {
        wait_for_cold_reads(&rig);
        rig.daemon.signal(signal);
        rig.daemon.wait();
        rig.daemon.restart();
    }
    work.finish();
}
