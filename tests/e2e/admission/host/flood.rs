//! Tests that other callers are still served while one tenant floods the API socket.

use crate::admission::*;
use crate::support::assert_promtool_accepts;
use awc_tests::{Flood, Sandbox};

#[test]
fn a_flood_shuts_nobody_else_out_and_leaves_nothing_behind() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    // The governor has so few slots and so short a queue that it refuses much of the flood.
    let daemon = daemon_with(
        "[api]\nread_timeout = \"1h\"\nmax_connections_per_tenant = 200\n\
         [governor]\nmax_concurrency = 8\nmax_waiters_per_tenant = 16\npark_deadline = \"1m\"",
    )
    .start(&sandbox);
    let flood = Flood::start(&daemon, ALICE);
    eventually("the flood is both served and refused", || {
        let (served, refused) = flood.counts();
        served > 200 && refused > 200
    });
    refused(
        ask(&daemon, ALICE).reply(),
        429,
        "api.max_connections_per_tenant",
    );
    for _ in 0..5 {
        assert!(daemon.awc(&["status"])["state"].is_string());
        assert!(daemon.awc_as(BOB, &["tenants"])["tenants"].is_array());
    }
    assert_eq!(compact(&daemon, "", "during", "{}").reply().status, 200);

    let (_, refusals) = flood.stop();
    wait_until_drained(&daemon);
    assert_promtool_accepts(&sandbox, &daemon.scrape());
    let parking = (
        "governor.max_waiters_per_tenant",
        refusals.try_into().unwrap(),
    );
    assert_refusals(&daemon, &[parking, ("api.max_connections_per_tenant", 1)]);
    assert_eq!(
        daemon.scrape().sum("awc_governor_sheds_total", &[]),
        refusals as f64
    );
}
