//! Tests how the daemon describes itself: `awc limits` and the OpenAPI document.

use crate::admission::*;
use crate::manual::pages::{Page, assert_agree};
use awc_tests::{Fs, MIB, NOBODY, Sandbox, Volume, run};
use serde_json::json;
use std::collections::BTreeSet;

#[test]
fn limits_show_each_value_with_its_source() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 32 * MIB);
    let daemon = daemon_with("cache.min_free_bytes = 3000\napi.max_waiters = 7")
        .config("api_rate_per_second = 500")
        .config(&format!(
            "[[volumes]]\npath = {:?}\nmin_free_bytes = 600",
            volume.path()
        ))
        .start(&sandbox);
    wait_for_database(&daemon, "ready");
    let find = |uid, key: &str, applies_to: Value| {
        let limits = daemon.awc_as(uid, &["limits"]);
        let mut rows = limits["limits"].as_array().unwrap().iter();
        let row = rows.find(|row| row["key"] == key && row["applies_to"] == applies_to)?;
        Some(json!([row["value"], row["source"], row["enforced"]]))
    };
    let (state, other) = (json!(sandbox.path()), json!(volume.path()));
    for (key, applies_to, value, source) in [
        ("api.max_waiters", Value::Null, 7, "config"),
        (
            "api.max_operations_per_tenant",
            Value::Null,
            10_000,
            "default",
        ),
        ("accounting.max_tenants", Value::Null, 256, "default"),
        ("state.disk_reserve_bytes", Value::Null, 500, "default"),
        ("cache.min_free_bytes", state.clone(), 3000, "config"),
        ("pressure.emergency_free_bytes", state, 1000, "default"),
        ("cache.min_free_bytes", other, 600, "config"),
        ("quota.api_rate_per_second", json!("bob"), 500, "config"),
    ] {
        assert_eq!(
            find(BOB, key, applies_to),
            Some(json!([value, source, true])),
            "{key}"
        );
    }
    assert_eq!(find(ALICE, "quota.api_rate_per_second", json!("bob")), None);
    assert!(run(&mut daemon.client(&["limits"])).contains("\nFor bob\n"));
}

#[test]
fn without_privileges_only_the_limits_that_need_them_are_not_enforced() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("pressure.stall_source = \"ebpf\"")
        .uid(NOBODY)
        .start(&sandbox);
    let limits = daemon.awc(&["limits"]);
    let rows = limits["limits"].as_array().unwrap().iter();
    let off = rows
        .filter(|row| row["enforced"] == false)
        .map(|row| &row["key"]);
    let expected = [
        "quota.max_upper_bytes",
        "quota.max_upper_inodes",
        "accounting.max_tenants",
        "accounting.max_dirty_files",
        "pressure.prefetch_disabled_psi_some_bp",
        "pressure.new_mounts_disabled_psi_full_bp",
    ];
    assert_eq!(off.collect::<Vec<_>>(), expected);
}

#[test]
fn the_openapi_document_is_whole_and_agrees_with_the_daemon_and_the_manual() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("").start(&sandbox);
    let document = Connection::open(&daemon, ALICE)
        .get("/v1/openapi.json")
        .body;
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
    let mut routes = BTreeSet::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            let (method, lane) = (method.to_uppercase(), operation["x-lane"].as_str().unwrap());
            routes.insert(format!("`{method} {path}` {lane}"));
            let request = format!("{method} {path} HTTP/1.1\r\n\r\n");
            let reply = Connection::open(&daemon, 0).send(&request).reply();
            let message = reply.body["error"]["message"].as_str().unwrap_or_default();
            assert!(
                reply.status != 405 && !message.starts_with("no route"),
                "{reply:?}"
            );
        }
    }
    let manual = Page::open("docs/api.md");
    let rows = manual.rows("route");
    let listed = rows.iter().map(|row| row.cells[..2].join(" "));
    assert_agree("docs/api.md", &listed.collect(), &routes);
}
