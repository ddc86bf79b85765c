//! Tests that two unprivileged users cannot see each other's snapshots or cache, and that imports
//! and exports use the caller's own file permissions.

use super::*;
use serde_json::json;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

const ANN: u32 = 61_001;
const BOB: u32 = 61_002;

fn two_tenants(sandbox: &Sandbox, toml: &str) -> Daemon {
    let entry = |name, uid| format!("[[tenants]]\nname = \"{name}\"\nuids = [{uid}]\n");
    start(
        sandbox,
        &format!("{toml}\n{}{}", entry("ann", ANN), entry("bob", BOB)),
    )
}

#[test]
fn tenants_see_only_their_own_snapshots_and_cache() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    // Anyone can enter this directory, so the daemon itself must make the store's content private.
    let store = sandbox.new_dir("store");
    let daemon = two_tenants(
        &sandbox,
        &format!("store.url = \"file://{}\"", text(&store)),
    );
    let source = tree(&sandbox, [1], 1);
    let imported = daemon.awc_as(ANN, &["import", text(&source), "--name", "secret"]);
    let id = imported["snapshot"].as_str().unwrap();
    daemon.awc_as(ANN, &["cache", "pin", "secret"]);
    assert_eq!(daemon.awc_as(ANN, &["ls"])["snapshots"][0]["snapshot"], id);
    assert_eq!(
        daemon.awc_as(ANN, &["cache"])["tenants"][0]["pins"][0]["name"],
        "secret"
    );

    assert_eq!(daemon.awc_as(BOB, &["ls"])["snapshots"], json!([]));
    assert_eq!(daemon.awc_as(BOB, &["cache"])["tenants"], json!([]));
    let refused = |args: &[&str]| failure(daemon.client(args).uid(BOB).gid(BOB), 1)["code"].take();
    for snapshot in ["secret", id, "../ann/names/secret"] {
        for command in [
            &["verify"][..],
            &["prefetch"],
            &["cache", "pin"],
            &["cache", "unpin"],
            &["export", "-o", "-"],
        ] {
            assert_eq!(refused(&[command, &[snapshot]].concat()), "NOT_FOUND");
        }
    }
    assert_eq!(
        refused(&["--tenant", "ann", "verify", "secret"]),
        "PERMISSION_DENIED"
    );
    assert_eq!(
        refused(&["snapshot", "copy", "secret", "--to-tenant", "bob"]),
        "PERMISSION_DENIED"
    );
    for private in [store.join("tenants"), daemon.state_dir().join("cache")] {
        assert!(!files(&private).is_empty());
        assert_eq!(
            fs::metadata(&private).unwrap().permissions().mode() & 0o777,
            0o700
        );
    }

    let copy = daemon.awc(&[
        "--tenant",
        "ann",
        "snapshot",
        "copy",
        "secret",
        "--to-tenant",
        "bob",
    ]);
    fs::remove_dir_all(store.join("tenants/ann")).unwrap();
    assert_eq!(
        daemon.awc_as(BOB, &["verify", "secret"])["snapshot"],
        copy["snapshot"]
    );
    read(&mount(&daemon, "bob", "secret"), 1, 1).unwrap();
}

#[test]
fn sources_and_exports_use_the_callers_own_rights() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (daemon, source) = (two_tenants(&sandbox, ""), tree(&sandbox, [1, 2], 1));
    daemon.awc_as(ANN, &["import", text(&source), "--name", "base"]);
    let before = stored(&daemon);
    fs::set_permissions(source.join("2"), PermissionsExt::from_mode(0o600)).unwrap();
    let as_ann = |args: &[&str]| failure(daemon.client(args).uid(ANN).gid(ANN), 1);
    let error = as_ann(&["import", text(&source), "--name", "more"]);
    assert_says(&error, "/2: Permission denied");
    assert_says(
        &as_ann(&["export", "base", "-o", text(&source.join("tar"))]),
        "Permission denied",
    );
    assert_eq!(stored(&daemon), before);
}
