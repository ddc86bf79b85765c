//! Tests the governor's limits on running requests, waiting requests and memory. To occupy a slot,
//! a test starts a compaction that has to wait for the SQLite guard's volume lease.

use crate::admission::*;
use awc_tests::Sandbox;

fn three_slots(governor: &str) -> DaemonBuilder {
    daemon_with(&format!(
        "state.disk_guard_deadline_ms = 10000\n[governor]\nmax_concurrency = 3\noperator_reserve = 1\n{governor}"
    ))
}

#[test]
fn tenants_cannot_take_the_operators_reserve() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = three_slots("park_deadline = \"200ms\"").start(&sandbox);
    let lease = hold_lease(&daemon);
    let mut holders = Vec::from([(); 2].map(|()| compact(&daemon, "", "", "{}")));
    wait_for_use(&daemon, "governor.max_concurrency", 2);
    refused(
        ask(&daemon, ALICE).reply(),
        429,
        "governor.operator_reserve",
    );
    assert_eq!(ask(&daemon, 0).reply().status, 200);

    holders.push(compact(&daemon, "", "", "{}"));
    wait_for_use(&daemon, "governor.max_concurrency", 3);
    let error = refused(ask(&daemon, ALICE).reply(), 429, "governor.max_concurrency");
    assert!(error["value"] == 3 && error["observed"] == 3);

    drop(lease);
    assert!(
        holders
            .into_iter()
            .all(|mut holder| holder.reply().status == 200)
    );
    wait_until_drained(&daemon);
    assert_refusals(
        &daemon,
        &[
            ("governor.operator_reserve", 1),
            ("governor.max_concurrency", 1),
        ],
    );
    let scrape = daemon.scrape();
    assert_eq!(scrape.sum("awc_governor_reserve_refusals_total", &[]), 1.0);
    assert_eq!(scrape.sum("awc_governor_sheds_total", &[]), 1.0);
}

#[test]
fn parked_requests_are_bounded_and_leave_with_their_clients() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = three_slots("park_deadline = \"1h\"\nmax_waiters = 3\nmax_waiters_per_tenant = 2")
        .start(&sandbox);
    let lease = hold_lease(&daemon);
    let holders = [(); 2].map(|()| compact(&daemon, "", "", "{}"));
    wait_for_use(&daemon, "governor.max_concurrency", 2);
    // A request that changes state keeps running, and keeps its slot, after its client has left.
    drop(holders);

    let [leaver, mut stayer] = [ALICE; 2].map(|uid| ask(&daemon, uid));
    wait_for_use(&daemon, "governor.max_waiters_per_tenant", 2);
    refused(
        ask(&daemon, ALICE).reply(),
        429,
        "governor.max_waiters_per_tenant",
    );
    let mut other = ask(&daemon, BOB);
    wait_for_use(&daemon, "governor.max_waiters", 3);
    refused(ask(&daemon, BOB).reply(), 429, "governor.max_waiters");
    drop(leaver);
    wait_for_use(&daemon, "governor.max_waiters", 2);

    drop(lease);
    assert_eq!((stayer.reply().status, other.reply().status), (200, 200));
    drop((stayer, other));
    wait_until_drained(&daemon);
    assert_refusals(
        &daemon,
        &[
            ("governor.max_waiters_per_tenant", 1),
            ("governor.max_waiters", 1),
        ],
    );
}

#[test]
fn a_request_that_can_never_fit_the_memory_budget_is_refused_for_good() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("governor.memory_budget_bytes = \"1MiB\"").start(&sandbox);
    let request = format!(
        "GET /v1/status HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n{}",
        " ".repeat(1_000_000)
    );
    let reply = |uid| Connection::open(&daemon, uid).send(&request).reply();
    refused(reply(ALICE), 422, "governor.memory_budget_bytes");
    assert_eq!(reply(0).status, 200);
    assert_refusals(&daemon, &[("governor.memory_budget_bytes", 1)]);
}
