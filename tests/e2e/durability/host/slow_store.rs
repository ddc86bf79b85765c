//! Tests that background clean-up finishes on a store so slow that the clean-up's requests take
//! more than two seconds in all.

use crate::workspaces::rig::{ALICE, Rig};
use awc_tests::{Fault, S3, Sandbox, eventually, run};
use std::fs;
use std::time::Duration;

#[test]
fn clean_up_and_expiry_end_on_a_slow_store() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let grace = "checkpoint.preserve_local_grace_seconds = 1";
    let mut rig = Rig::start(&sandbox, s3.daemon().config(grace), "");
    for name in ["discarded", "saved"] {
        rig.mount(ALICE, name);
        for _ in 0..8 {
            rig.sh(ALICE, name, "echo more >>work");
            rig.awc(ALICE, &["checkpoint", name]);
        }
    }
    let count = |directory: &str| {
        let prefix = format!("test/tenants/alice/{directory}/").replace('/', "%2F");
        let list = format!("?list-type=2&prefix={prefix}");
        run(&mut S3::curl(s3.address(), &list))
            .matches("<Key>")
            .count()
    };
    let records = count("leases/discarded");
    s3.proxy.inject(Fault::Down, "");
    rig.awc(ALICE, &["rm", "discarded", "--discard"]);
    rig.awc(ALICE, &["unmount", "saved"]);

    // The restarted daemon remembers nothing of the store, so it has to search for each workspace's
    // newest lease record.
    s3.proxy
        .inject(Fault::Delay(Duration::from_millis(400)), "");
    rig.daemon.restart();
    let homes = rig.daemon.state_dir().join("workspaces/alice");
    eventually("the upper has expired, and both clean-ups are done", || {
        fs::read_dir(&homes).unwrap().count() == 0
    });
    assert_eq!(count("pins"), 0);
    // One new lease record fences off the previous daemon's writes, and one ends the workspace.
    assert!(count("leases/discarded") <= records + 2);
}
