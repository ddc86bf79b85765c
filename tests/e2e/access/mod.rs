//! Tests that a caller's credentials decide its tenant, and that no tenant can see another.

mod host;

use crate::support::{column, items, mentions};
use awc_tests::{Daemon, Fs, MIB, NOBODY, Sandbox, Volume, run, tool};
use nix::unistd::{Gid, Group};
use serde_json::Value;
use std::os::unix::process::CommandExt;

const ALICE: u32 = 61_001;
const BOB: u32 = 61_002;
const MEMBER: u32 = 61_003;

#[test]
fn tenants_see_only_themselves_and_strangers_are_refused() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    volume.fill_to(30 * MIB);
    let [alice, bob, member] =
        ["alice", "bob", "user-61003.slice"].map(|name| sandbox.cgroup(name));
    let group = Group::from_gid(Gid::from_raw(NOBODY))
        .unwrap()
        .unwrap()
        .name;
    let daemon = Daemon::builder()
        .config(&format!("socket_group = {group:?}"))
        .watch(&[&volume])
        .ignore_stall()
        .reserve(&volume, 8 * MIB)
        .tenant("alice", &alice)
        .config(&format!("uids = [{ALICE}]"))
        .tenant("bob", &bob)
        .config(&format!("uids = [{BOB}]"))
        .start(&sandbox);
    for (cgroup, file, mib) in [
        (&member, "notes", 1),
        (&bob, "bob-plans", 1),
        (&alice, "diary", 8),
    ] {
        cgroup.run(&mut sandbox.workload("buffered", volume.path().join(file), mib * MIB));
    }
    daemon.wait_for_level(&volume, "CACHE_EVICTION");
    assert!(mentions(&daemon.awc(&["status"])["transitions"], "bob"));

    let names = |document: &Value| column(items(&document["tenants"]), "name").join(" ");
    let (tenants, status) = (
        daemon.awc_as(ALICE, &["tenants"]),
        daemon.awc_as(ALICE, &["status"]),
    );
    assert_eq!(names(&tenants), "alice");
    assert!(mentions(&tenants, "diary") && !mentions(&tenants, "bob-plans"));
    assert_eq!(
        column(items(&status["transitions"][0]["top_writers"]), "tenant"),
        ["alice"]
    );
    assert_eq!(
        names(&daemon.awc_as(BOB, &["tenants", "--tenant", "bob"])),
        "bob"
    );
    assert_eq!(names(&daemon.awc(&["tenants", "--tenant", "bob"])), "bob");

    for (uid, args) in [
        (ALICE, &["tenants", "--tenant", "bob"][..]),
        (MEMBER, &["tenants"]),
        (MEMBER, &["status"]),
    ] {
        let refused = daemon
            .client(args)
            .arg("--json")
            .uid(uid)
            .gid(uid)
            .output()
            .unwrap();
        assert_eq!(
            (refused.status.code(), &refused.stdout[..]),
            (Some(1), &[][..])
        );
        let error: Value = serde_json::from_slice(&refused.stderr).unwrap();
        assert_eq!(error["error"]["code"], "PERMISSION_DENIED", "{error}");
    }

    // The user who was just refused becomes a tenant by joining the socket's group, as either a
    // supplementary or a primary group.
    for groups in [
        format!("--regid={MEMBER} --groups=7,{NOBODY}"),
        format!("--regid={NOBODY} --clear-groups"),
    ] {
        let mut awc = tool("setpriv");
        awc.arg(format!("--reuid={MEMBER}")).args(groups.split(' '));
        awc.arg(sandbox.program("awc").get_program());
        let seen = run(awc
            .args(["tenants", "--json", "--socket"])
            .arg(daemon.socket()));
        assert_eq!(names(&serde_json::from_str(&seen).unwrap()), "user-61003");
    }
}
