//! Tests that a tenant can neither see nor reach another tenant's workspaces, and that a daemon
//! without privileges refuses to mount.

use crate::support::column;
use crate::workspaces::rig::{ALICE, BOB, ROOT, Rig, can, overlays, read};
use awc_tests::{Daemon, NOBODY, Sandbox};

#[test]
fn a_tenant_reaches_only_its_own_workspaces() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    let secret = rig.mount(ALICE, "secret");
    rig.sh(ALICE, "secret", "echo mine >notes; chmod 777 . notes");
    let (_running, cgroup) = rig.start_sh(
        ALICE,
        "secret",
        "grep ^0:: /proc/self/cgroup; exec sleep 600",
    );
    assert!(!overlays(&sandbox)[0].contains("secret") && !cgroup.contains("secret"));

    assert!(rig.list(BOB).is_empty());
    for args in [
        &["mount", "--name=secret"][..],
        &["run", "secret", "true"],
        &["unmount", "secret"],
        &["rm", "secret", "--discard"],
    ] {
        rig.refused(BOB, args, 1, "no workspace secret");
        rig.refused(BOB, &[&["--tenant=alice"], args].concat(), 1, "only root");
    }
    let bobs = rig.mount(BOB, "secret");
    assert_eq!(read(bobs.join("notes")), "base");
    assert_eq!(column(&rig.list(ROOT), "tenant"), ["alice", "bob"]);

    let state = rig.daemon.state_dir();
    assert!(can(ALICE, "cat $1/notes", &secret));
    assert!(!can(BOB, "cat $1/notes", &secret));
    for uid in [ALICE, BOB] {
        for private in ["workspaces", "lowers", "cache", "store"] {
            assert!(state.join(private).exists());
            assert!(!can(uid, "cd $1", &state.join(private)), "{private}");
        }
        assert!(!can(uid, "ls $1", &state.join("mounts")));
        for script in ["chmod 777 $1", "mkdir $1/x"] {
            assert!(!can(uid, script, secret.parent().unwrap()));
        }
    }
}

#[test]
fn a_daemon_without_privileges_says_so_and_leaves_nothing() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::start(&sandbox, Daemon::builder().uid(NOBODY), "");
    rig.refused(ALICE, &["mount", "base", "--name=job"], 1, "needs root");
    assert!(rig.list(ALICE).is_empty() && !rig.home("job").exists());
}
