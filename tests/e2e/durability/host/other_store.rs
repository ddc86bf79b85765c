//! Tests what happens to workspaces when the daemon is restarted with a different `store.url`.

use super::{checkpoint, objects};
use crate::workspaces::rig::{ALICE, Rig, read, text};
use awc_tests::{Sandbox, eventually, run, tool};
use std::fs;
use std::path::Path;

const REFUSAL: &str = "was not made in the store at";

fn restart_on(rig: &mut Rig<'_>, store: &Path) {
    let config = read(rig.daemon.config_file());
    let others = config.lines().filter(|line| !line.starts_with("store.url"));
    let others = Vec::from_iter(others).join("\n");
    let config = format!("store.url = \"file://{}\"\n{others}", store.display());
    fs::write(rig.daemon.config_file(), config).unwrap();
    rig.daemon.restart();
}

#[test]
fn an_upper_is_neither_saved_to_nor_deleted_for_another_store() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let root = rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "echo saved >work");
    checkpoint(&rig, "job");
    rig.mount(ALICE, "doomed");
    let own = rig.daemon.state_dir().join("store");

    let other = sandbox.new_dir("other");
    restart_on(&mut rig, &other);
    for command in [
        &["checkpoint", "job", "--save-as=rescued"][..],
        &["checkpoint", "job"],
        &["rm", "job"],
    ] {
        rig.refused(ALICE, command, 1, REFUSAL);
    }
    assert_eq!(read(root.join("work")), "saved\n");
    rig.awc(ALICE, &["unmount", "job"]);
    rig.refused(ALICE, &["mount", "--name=job"], 1, REFUSAL);
    rig.awc(ALICE, &["rm", "doomed", "--discard"]);
    assert!(!other.join("tenants/alice/leases").exists());

    restart_on(&mut rig, &own);
    eventually("the deleted upper's pin has left its own store", || {
        objects(&rig, "pins").len() == 1
    });
    assert_eq!(rig.awc(ALICE, &["rm", "job"])["discarded"], false);
}

#[test]
fn a_copy_of_the_store_serves_with_either_its_identity_or_the_pins() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    for left_out in ["identity", "tenants/alice/pins"] {
        let (own, copy) = (
            rig.daemon.state_dir().join("store/."),
            sandbox.new_dir("copy"),
        );
        run(tool("cp").args(["-a", text(&own), text(&copy)]));
        run(tool("rm").arg("-r").arg(copy.join(left_out)));
        restart_on(&mut rig, &copy);
        rig.sh(ALICE, "job", "echo more >>work");
        rig.awc(ALICE, &["verify", &checkpoint(&rig, "job")]);
    }
}
