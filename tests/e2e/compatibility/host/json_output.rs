//! The fields that `awc --json` prints, found by running each command. The OpenAPI document has the
//! fields that lie deeper, and those that are printed only at times.

use super::interface::Lines;
use crate::workspaces::rig::{BOB, ROOT, Rig, error_of, text};
use serde_json::Value;

/// How many levels of objects are listed.
const DEPTH: usize = 2;

/// Run in this order by root, for bob, who has the workspace `job`.
const COMMANDS: &str = "\
    checkpoint job --name=first
    log job
    diff base job
    export job --output=TAR
    import TAR --name=imported
    verify first
    prefetch first
    cache pin first
    cache status
    cache unpin first
    snapshot copy first --to-tenant=alice
    mount first --name=fork
    attach fork CGROUP
    detach fork CGROUP
    ls
    lease show
    lease show fork
    lease revoke fork
    unmount fork
    rm fork
    snapshot rm base
    gc
    note hello
    events
    audit
    checkpoint job --no-wait
    wait OPERATION
    tenant freeze bob
    tenant show
    tenant thaw bob
    tenant offboard bob --dry-run
    limits
    doctor
    state compact";
/// What is in the lists of these depends on timing, so only their outer fields are listed.
const TIMED_COMMANDS: [&str; 5] = [
    "status",
    "tenants",
    "tenants --since=1h",
    "explain",
    "operations",
];

pub(super) fn add(rig: &Rig<'_>, lines: &mut Lines) {
    rig.mount(BOB, "job");
    rig.sh(BOB, "job", "echo more >>notes");
    let (tar, container) = (
        rig.sandbox.path().join("job.tar"),
        rig.sandbox.cgroup("bob/container"),
    );
    let mut operation = String::new();
    let commands = COMMANDS.lines().map(|command| (command.trim(), DEPTH));
    for (command, depth) in commands.chain(TIMED_COMMANDS.map(|command| (command, 1))) {
        let filled = (command.replace("OPERATION", &operation))
            .replace("CGROUP", container.name())
            .replace("TAR", text(&tar));
        let arguments = Vec::from_iter(["--tenant=bob"].into_iter().chain(filled.split(' ')));
        let document = rig.awc(ROOT, &arguments);
        if command.ends_with("--no-wait") {
            document["id"].as_str().unwrap().clone_into(&mut operation);
        }
        add_fields(&format!("json awc {command}: "), &document, depth, lines);
    }
    for (whose, arguments) in [
        ("client", ["--json", "ls", "--wrong"]),
        ("daemon", ["--json", "verify", "absent"]),
    ] {
        let output = rig.command(BOB, &arguments).output().unwrap();
        add_fields(
            &format!("json error of the {whose}: .error"),
            &error_of(&output),
            1,
            lines,
        );
    }
}

fn add_fields(place: &str, value: &Value, depth: usize, lines: &mut Lines) {
    match value {
        Value::Array(elements) => {
            for element in elements {
                add_fields(&format!("{place}[]"), element, depth, lines);
            }
        }
        Value::Object(fields) if depth > 0 => {
            for (name, field) in fields {
                let place = format!("{place}.{name}");
                add_fields(&place, field, depth - 1, lines);
                lines.insert(place);
            }
        }
        _ => {}
    }
}
