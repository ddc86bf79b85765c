//! Tests what the audit trail records, who may read it, and that refusals cannot push changes out
//! of it.

use crate::history::*;
use crate::workspaces::rig::{ALICE, BOB, Rig};
use awc_tests::{Fs, MIB, Sandbox, Volume, eventually, run};

/// Returns the audit records, from the JSON lines that `awc audit` prints.
fn trail(daemon: &Daemon) -> Vec<Value> {
    let lines = run(&mut daemon.client(&["audit"]));
    Vec::from_iter(
        lines
            .lines()
            .map(|line| serde_json::from_str(line).unwrap()),
    )
}

fn brief(record: &Value) -> String {
    let fields = ["principal", "tenant", "action", "decision", "outcome"];
    (fields.map(|field| record[field].as_str().unwrap())).join(" ")
}

#[test]
fn mutations_and_refusals_are_in_order_durable_and_without_secrets() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    rig.refused(BOB, &["audit"], 1, "only the operator");
    rig.awc(
        ALICE,
        &["mount", "base", "--name=job", "--idempotency-key=hush"],
    );
    rig.list(ALICE);
    rig.awc(ALICE, &["rm", "job", "--discard"]);
    rig.daemon.restart();

    let records = trail(&rig.daemon);
    assert_eq!(
        Vec::from_iter(records.iter().map(brief)),
        [
            "operator alice import allowed OK",
            "operator bob import allowed OK",
            "uid:61002 bob audit refused PERMISSION_DENIED",
            "uid:61001 alice mount allowed OK",
            "uid:61001 alice remove allowed OK",
        ]
    );
    assert_eq!(records[4]["asked"], json!({"discard": true}));
    assert!(!json!(records).to_string().contains("hush"));
}

#[test]
fn a_flood_of_refusals_pushes_out_no_mutation() {
    for limit in ["max_refusals_per_tenant = 20", "max_bytes = \"16KiB\""] {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let builder = Daemon::builder().config(&format!("audit.{limit}"));
        let rig = Rig::start(&sandbox, builder, "");
        rig.mount(ALICE, "job");
        let before = trail(&rig.daemon);
        let mut flood = Connection::open(&rig.daemon, ALICE);
        assert!((0..3000).all(|_| flood.get("/v1/audit").status == 403));
        rig.awc(ALICE, &["unmount", "job"]);

        eventually("the flood is trimmed", || {
            stored(&rig.daemon, "audit") < 100.0
        });
        let after = trail(&rig.daemon);
        assert_eq!(after[..3], before);
        assert_eq!(after[3]["decision"], "refused");
        assert!(after.iter().any(|record| record["action"] == "unmount"));
    }
}

#[test]
fn what_a_full_disk_had_no_room_for_is_recorded_as_a_gap() {
    const CHANGES: u64 = 200;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    let builder = builder.config("history.set_aside_bytes = \"64KiB\"");
    let mut rig = Rig::start(&sandbox, builder, "");
    eventually("the volume is full", || volume.fill_to(0) == 0);
    let mut operator = Connection::open(&rig.daemon, 0);
    for _ in 0..CHANGES {
        let reply = operator.post("/v1/tenants/bob/thaw", &Value::Null);
        assert_eq!(reply.status, 200, "{reply:?}");
    }
    rig.daemon.restart();
    volume.fill_to(32 * MIB);

    let count =
        |records: &[Value], action| records.iter().filter(|own| own["action"] == action).count();
    eventually("the gap is told", || count(&trail(&rig.daemon), "gap") > 0);
    let records = trail(&rig.daemon);
    let lost: u64 = records.iter().filter_map(|own| own["lost"].as_u64()).sum();
    let kept = count(&records, "thaw") as u64;
    assert!(
        kept > 0 && lost > 0 && kept + lost == CHANGES,
        "{kept} and {lost}"
    );
}
