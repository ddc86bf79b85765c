//! Tests that `awc tenant offboard` removes one tenant's data everywhere, and leaves the other's.

use crate::history::*;
use crate::workspaces::rig::{ALICE, BOB, ROOT, Rig, read};
use awc_tests::{Sandbox, eventually, run, tool};
use std::collections::BTreeSet;

/// Returns the stores that have a count above zero in one of an offboarding report's lists.
fn stores(list: &Value) -> BTreeSet<&str> {
    let held = items(list).iter().filter(|own| own["count"] != 0);
    held.map(|own| own["store"].as_str().unwrap()).collect()
}

/// Returns the files in the state directory that are beneath a directory named after `tenant`.
fn files_of(rig: &Rig<'_>, tenant: &str) -> Vec<String> {
    let mut find = tool("find");
    find.args([
        ".",
        "-xdev",
        "-type",
        "f",
        "-path",
        &format!("*/{tenant}/*"),
    ]);
    let found = run(find.current_dir(rig.daemon.state_dir()));
    found.lines().map(Into::into).collect()
}

#[test]
fn a_tenant_goes_from_every_store_but_not_while_it_has_unsaved_work() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let builder = Daemon::builder().config("spill.threshold_bytes = 4000");
    let mut rig = Rig::start(&sandbox, builder, "");
    for (uid, tenant) in [(ALICE, "alice"), (BOB, "bob")] {
        rig.awc(uid, &["mount", "base", "--name=job", "--idempotency-key=k"]);
        rig.sh(uid, "job", "cat notes >saved");
        rig.awc(uid, &["checkpoint", "job", "--name=saved"]);
        rig.awc(uid, &["cache", "pin", "saved"]);
        rig.sh(uid, "job", "echo unsaved >mine");
        add_notes(&rig.daemon, tenant, [heavy_note(9000)]);
    }
    // A clean stop writes the tenants' usage roll-ups.
    assert!(rig.daemon.terminate().success());
    rig.daemon.restart();
    eventually("both are spilled", || stored(&rig.daemon, "spill") == 2.0);
    let records = |rig: &Rig<'_>, uid| rig.awc(uid, &["events"])["events"].take();
    let (alices, bobs) = (records(&rig, ALICE), records(&rig, BOB));

    let offboard = ["tenant", "offboard", "bob"];
    rig.refused(BOB, &offboard, 1, "only the operator");
    rig.refused(ROOT, &offboard, 1, "nothing was removed: job has changes");
    let mut dry = rig.command(ROOT, &["--json"]);
    let dry = dry.args(offboard).arg("--dry-run").output().unwrap();
    let planned: Value = serde_json::from_slice(&dry.stdout).unwrap();
    assert_eq!(items(&planned["obstacles"]).len(), 1);
    assert_eq!(records(&rig, BOB), bobs);
    assert_eq!(rig.sh(BOB, "job", "cat mine"), "unsaved\n");

    eventually("its command has gone", || {
        rig.list(BOB)[0]["cgroups"] == json!([])
    });
    add_notes(&rig.daemon, &format!("user-{BOB}"), [note("from a login")]);
    let done = rig.awc(ROOT, &[&offboard[..], &["--discard"]].concat());
    let removed =
        "workspaces snapshots cache_objects idempotency_keys events operation_index usage spill";
    assert_eq!(
        stores(&done["removed"]),
        removed.split(' ').collect(),
        "{done}"
    );
    assert_eq!(stores(&planned["removed"]), stores(&done["removed"]));
    assert!(
        stores(&done["kept"])
            .is_superset(&["audit", "lease_records", "config", "session_records"].into())
    );
    rig.awc(ROOT, &["tenant", "offboard", &format!("user-{BOB}")]);

    rig.daemon.restart();
    let may_stay = ["/leases/", "/removed/", "/uploads/"];
    for file in files_of(&rig, "bob") {
        assert!(may_stay.iter().any(|kind| file.contains(kind)), "{file}");
    }
    let listed = rig.awc(BOB, &["ls"]);
    assert!(items(&listed["workspaces"]).is_empty() && items(&listed["snapshots"]).is_empty());
    assert_eq!(records(&rig, BOB), json!([]));
    let period = rig.awc(BOB, &["tenants", "--since=1h"]);
    assert_eq!(
        period["tenants"][0]["store_written_bytes"]
            .as_u64()
            .unwrap_or(0),
        0
    );

    assert_eq!(records(&rig, ALICE), alices);
    assert_eq!(stored(&rig.daemon, "spill"), 1.0);
    assert_eq!(read(rig.home("job").join("upper/mine")), "unsaved\n");
    rig.awc(ALICE, &["verify", "saved"]);
}
