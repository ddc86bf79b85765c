//! Tests leases, resuming and the store's clean-up, with real daemons that share a store.

mod host;

use awc_tests::{Daemon, DaemonBuilder, Sandbox};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};

/// Lease settings under which a lease is renewed every second, and expires soon after renewals
/// stop.
const BRISK: &str = "lease.renew_interval_seconds = 1\nlease.expiry_seconds = 4";

fn start(sandbox: &Sandbox, builder: DaemonBuilder, toml: &str) -> Daemon {
    builder
        .watch(&[])
        .ignore_stall()
        .config(toml)
        .start(sandbox)
}

/// Starts a daemon whose store is `directory`.
fn start_on(sandbox: &Sandbox, directory: &Path, toml: &str) -> Daemon {
    let store = format!("store.url = \"file://{}\"", directory.display());
    start(sandbox, Daemon::builder().config(&store), toml)
}

/// Imports the snapshot `name`, whose one file, `from`, holds that name. Returns the snapshot's id.
fn import(sandbox: &Sandbox, daemon: &Daemon, name: &str) -> String {
    let tree = sandbox.new_dir("tree");
    fs::write(tree.join("from"), name).unwrap();
    snapshot(&daemon.awc(&["import", tree.to_str().unwrap(), "--name", name]))
}

fn snapshot(answer: &Value) -> String {
    answer["snapshot"].as_str().unwrap().into()
}

#[track_caller]
fn mount(daemon: &Daemon, args: &[&str]) -> PathBuf {
    daemon.awc(&[&["mount"], args].concat())["path"]
        .as_str()
        .unwrap()
        .into()
}

#[track_caller]
fn read(directory: &Path, file: &str) -> String {
    fs::read_to_string(directory.join(file)).unwrap()
}

fn write(directory: &Path, file: &str, text: &str) {
    fs::write(directory.join(file), text).unwrap();
}

#[track_caller]
fn refused(daemon: &Daemon, args: &[&str], words: &str) {
    let output = daemon.client(&["--json"]).args(args).output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && error.contains(words),
        "no {words:?} in {output:?}"
    );
}

#[track_caller]
fn lease(daemon: &Daemon, workspace: &str) -> Value {
    daemon.awc(&["lease", "show", workspace])
}

/// Returns the workspace's row in `awc ls`, or null if it has none.
fn listed(daemon: &Daemon, workspace: &str) -> Value {
    let all = daemon.awc(&["ls", "--workspaces"]);
    let mut all = all["workspaces"].as_array().unwrap().iter();
    all.find(|row| row["name"] == workspace)
        .cloned()
        .unwrap_or_default()
}

#[test]
fn a_workspace_moves_to_another_host_and_its_store_empties() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let store = sandbox.new_dir("store");
    let [a, b] = [(); 2].map(|()| start_on(&sandbox, &store, ""));
    import(&sandbox, &a, "base");
    write(&mount(&a, &["base", "--name=job"]), "work", "a's");
    let head = snapshot(&a.awc(&["checkpoint", "job"]));
    refused(&b, &["mount", "--name=job"], "is in use on");
    refused(&b, &["mount", "base", "--name=job"], "exists in the store");
    a.awc(&["unmount", "job"]);
    assert_eq!(lease(&b, "job")["state"], "RELEASED");

    assert_eq!(read(&mount(&b, &["--name=job"]), "work"), "a's");
    let taken = &a.awc(&["lease"])["leases"][0];
    assert_eq!(
        (&taken["state"], &taken["generation"]),
        (&"ACTIVE".into(), &2.into())
    );
    assert_eq!(taken["head"], head);

    a.awc(&["rm", "job"]);
    assert_eq!(lease(&a, "job")["state"], "ACTIVE", "a's was only a copy");
    b.awc(&["rm", "job"]);
    refused(&a, &["mount", "--name=job"], "no workspace job");
    for snapshot in ["base", &head] {
        a.awc(&["snapshot", "rm", snapshot]);
    }
    let objects = |kind| {
        fs::read_dir(store.join("tenants/default").join(kind))
            .unwrap()
            .count()
    };
    let (packs, planned) = (objects("packs"), a.awc(&["gc", "--dry-run"]));
    assert_eq!(
        (planned["packs"].as_u64(), objects("packs")),
        (Some(packs as u64), packs)
    );
    assert_eq!(b.awc(&["gc"])["bytes"], planned["bytes"]);
    assert_eq!(["packs", "snapshots", "pins", "names"].map(objects), [0; 4]);
}
