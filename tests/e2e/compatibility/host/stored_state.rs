//! Opens the state directory and the store that each release wrote, as after an upgrade and a reboot.

use super::state_image::{self, REQUESTS_WITH_KEYS, awc};
use super::tree::{self, Tree};
use super::{STATE_IMAGE, recorded};
use crate::support::items;
use crate::workspaces::rig::{ALICE, error_of, path, read};
use awc_tests::{Daemon, Sandbox, eventually};
use serde_json::Value;

#[test]
fn all_that_a_release_stored_opens_whole() {
    for image in recorded(STATE_IMAGE) {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = state_image::mount_copy(&sandbox, &image);
        let expected: Value = serde_json::from_str(&read(volume.join("expected.json"))).unwrap();
        let daemon = state_image::start(&sandbox, &volume);
        check_answers(&daemon, &expected);
        check_that_unsaved_changes_are_known(&daemon);
        // Nothing that is read below may be taken for garbage.
        awc(&daemon, "gc --abandon-after=0s");
        for (name, tree) in trees(&expected["snapshots"]) {
            check_snapshot(&daemon, name, &tree);
        }
        for (name, tree) in trees(&expected["workspaces"]) {
            check_workspace(&daemon, name, &tree);
        }
    }
}

fn trees(by_name: &Value) -> impl Iterator<Item = (&String, Tree)> {
    let parse = |(name, tree): (_, &Value)| (name, serde_json::from_value(tree.clone()).unwrap());
    by_name.as_object().unwrap().iter().map(parse)
}

/// Whether `now` has all that `then` has. It may have more fields, and its lists more entries.
fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, then)| includes(&now[name], then)),
        (Value::Array(now), Value::Array(then)) => then
            .iter()
            .all(|then| now.iter().any(|now| includes(now, then))),
        _ => now == then,
    }
}

fn check_answers(daemon: &Daemon, expected: &Value) {
    eventually(
        "the workspaces are mounted again and the cache is counted",
        || {
            let listed = awc(daemon, "ls --workspaces");
            let is_settled = |row: &Value| row["state"] == "mounted" || row["state"] == "unmounted";
            items(&listed["workspaces"]).iter().all(is_settled)
                && awc(daemon, "cache")["reconciled"] == true
        },
    );
    for (command, then) in expected["answers"].as_object().unwrap() {
        let now = awc(daemon, command);
        assert!(
            includes(&now, then),
            "`awc {command}` gave {then:#} and now gives {now:#}"
        );
    }
    for request in REQUESTS_WITH_KEYS {
        let (now, then) = (awc(daemon, request), &expected["replies"][request]);
        assert!(
            then.is_object() && includes(&now, then),
            "`awc {request}` gave {then} and now gives {now}"
        );
    }
    assert_eq!(awc(daemon, "lease show revoked")["state"], "REVOKED");
    assert_eq!(
        awc(daemon, "lease show saved-unmounted")["state"],
        "RELEASED"
    );
}

fn check_that_unsaved_changes_are_known(daemon: &Daemon) {
    for name in ["unsaved", "continued", "unsaved-unmounted"] {
        let refused = daemon
            .client(&["--json", "--tenant=alice", "rm", name])
            .output();
        assert_eq!(error_of(&refused.unwrap())["code"], "CONFLICT", "{name}");
    }
}

fn check_snapshot(daemon: &Daemon, snapshot: &str, expected: &Tree) {
    awc(daemon, &format!("verify {snapshot}"));
    let mounted = awc(daemon, &format!("mount {snapshot} --name=view --read-only"));
    tree::assert_holds(&path(&mounted), expected);
    awc(daemon, "rm view");
}

/// Reads the workspace, changes a file that the release had changed, and saves all of it.
fn check_workspace(daemon: &Daemon, name: &str, expected: &Tree) {
    let listed = awc(daemon, "ls --workspaces");
    let row = items(&listed["workspaces"])
        .iter()
        .find(|row| row["name"] == name);
    let root = match row.unwrap() {
        row if row["state"] == "mounted" => path(row),
        _ => path(&awc(daemon, &format!("mount --name={name}"))),
    };
    tree::assert_holds(&root, expected);
    if name == "read-only" {
        return;
    }
    tree::sh(
        ALICE,
        &root,
        "echo upgraded >>appended; echo upgraded >>dir/twin; cmp twin dir/twin",
    );
    let option = if name == "revoked" {
        "--save-as"
    } else {
        "--name"
    };
    awc(daemon, &format!("checkpoint {name} {option}=after-{name}"));
    check_snapshot(daemon, &format!("after-{name}"), &tree::describe(&root));
}
