//! Tests what the commands, the log and the metrics say about a culprit, and who may read it.

use crate::culprits::*;
use crate::support::{assert_near, items, mentions, number};
use serde_json::json;
use std::fs;

const ALICE: u32 = 61_001;

fn incident(daemon: &Daemon, uid: u32) -> Value {
    daemon.awc_as(uid, &["explain"])["incidents"][0].take()
}

#[test]
fn a_culprit_leads_to_its_file_cgroup_and_process_and_outlives_the_incident() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, hog) = (volume(&sandbox), sandbox.cgroup("hog.service"));
    let builder = watching(&volume).config("pressure.relax_after = \"100ms\"");
    let mut daemon = builder.reserve(&volume, RESERVE).start(&sandbox);
    let _idle = hog.spawn(tool("sleep").arg("600"));
    let writer = grow(&hog, &volume, "app.log", 40);
    let path = volume.path().join("app.log");

    let culprit = wait_for_culprit(&daemon, &volume, "hog.service");
    assert_eq!(culprit["files"][0]["path"], json!(path));
    assert_eq!(culprit["cgroup"], hog.name());
    assert_eq!(culprit["pid"], writer.id());
    eventually("the writer has become sleep", || {
        daemon.tenant("hog.service")["processes"][0]
            == json!({"pid": writer.id(), "command": "sleep"})
    });
    let tenant = daemon.tenant("hog.service");
    assert_eq!(items(&tenant["processes"]).len(), 2);
    assert_eq!(tenant["cgroups"], json!([hog.name()]));
    assert_near("growth", number(&tenant["grown_bytes"]), 40 * MIB);

    let (scrape, labels) = (
        daemon.scrape(),
        [("tenant", "hog.service"), ("volume", volume.name())],
    );
    assert!(scrape.sum("awc_volume_culprit_share", &labels) > 0.9);
    assert_near(
        "growth",
        scrape.sum("awc_tenant_grown_bytes", &labels),
        40 * MIB,
    );
    assert_eq!(scrape.sum("awc_tenant_grown_inodes", &labels), 1.0);
    let sentence = "hog.service is the culprit, with ";
    let status = words(&daemon, &["status"]);
    assert!(status.contains(&format!("blame {sentence}")), "{status}");
    assert!(status.contains(&format!("pid {}", writer.id())), "{status}");
    assert!(words(&daemon, &["tenants"]).contains(&format!(
        "{} sleep {}",
        writer.id(),
        hog.name()
    )));
    eventually("the log names the culprit", || {
        let log = daemon.log();
        (log.lines()).any(|line| line.contains("pressure rose") && line.contains(sentence))
    });

    fs::remove_file(&path).unwrap();
    let file = |daemon: &Daemon| daemon.tenant("hog.service")["hot_files"][0].take();
    assert_eq!(file(&daemon)["deleted_bytes"], 40 * MIB);
    eventually("explain has the deleted file", || {
        incident(&daemon, 0)["writers"][0]["files"][0]["deleted"] == true
    });
    drop(writer);
    eventually("the file is freed", || file(&daemon)["freed"] == true);
    volume.sync();
    daemon.wait_for_level(&volume, "NORMAL");
    assert!(daemon.volume(volume.name())["blame"].is_null());
    assert!(
        daemon
            .scrape()
            .select("awc_volume_culprit_share", &[])
            .is_empty()
    );
    for command in ["tenants", "explain"] {
        assert!(!words(&daemon, &[command]).contains("(deleted)"));
    }

    assert!(daemon.terminate().success());
    daemon.restart();
    let incident = incident(&daemon, 0);
    assert_eq!(incident["culprit"]["tenant"], "hog.service", "{incident}");
    assert!(incident["ended"].is_string() && incident["victims"] == json!([]));
    let told = words(&daemon, &["explain"]);
    assert!(
        told.contains(sentence) && !told.contains("(deleted)"),
        "{told}"
    );
}

#[test]
fn only_root_and_the_culprit_learn_its_name_and_offboarding_deletes_it() {
    const BOB: u32 = ALICE + 1;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, hog) = (volume(&sandbox), sandbox.cgroup("secret"));
    let daemon = (watching(&volume).reserve(&volume, RESERVE))
        .tenant("bob", &hog)
        .config(&format!("uids = [{BOB}]"))
        .start(&sandbox);
    let _writer = grow(&hog, &volume, "secret.log", 40);
    wait_for_culprit(&daemon, &volume, "bob");
    eventually("bob reads that he is the culprit", || {
        incident(&daemon, BOB)["culprit"]["tenant"] == "bob"
    });

    for command in ["status", "explain", "tenants", "events"] {
        let answer = daemon.awc_as(ALICE, &[command]);
        assert!(
            !mentions(&answer, "bob") && !mentions(&answer, "secret"),
            "{answer}"
        );
        let has_blame = ["status", "explain"].contains(&command);
        assert_eq!(
            mentions(&answer, "Another tenant is the culprit"),
            has_blame
        );
    }
    assert_eq!(incident(&daemon, ALICE)["blame_kind"], "withheld");

    daemon.awc(&["tenant", "offboard", "bob", "--history-only"]);
    let incident = incident(&daemon, 0);
    assert!(incident["culprit"].is_null() && !mentions(&incident["blame"], "bob"));
    assert_eq!(incident["blame_kind"], "withheld");
}

#[test]
fn deleting_the_culprits_file_does_not_pass_the_blame_to_an_earlier_grower() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume(&sandbox);
    let [earlier, hog] = ["earlier.service", "hog.service"].map(|name| sandbox.cgroup(name));
    let daemon = watching(&volume).reserve(&volume, RESERVE).start(&sandbox);
    drop(grow(&earlier, &volume, "data", 16));
    // Growth within one second is pooled, and the hog's must count as the later.
    daemon.tenant("earlier.service");
    std::thread::sleep(std::time::Duration::from_millis(1100));
    drop(grow(&hog, &volume, "log", 40));
    volume.sync();
    wait_for_culprit(&daemon, &volume, "hog.service");
    fs::remove_file(volume.path().join("log")).unwrap();
    eventually("the shortage is over", || {
        daemon.volume(volume.name())["blame_kind"] == "recovering"
    });
    assert!(!daemon.log().contains("earlier.service is the culprit"));
    assert_eq!(incident(&daemon, 0)["culprit"]["tenant"], "hog.service");
}

#[test]
fn with_nobody_to_name_the_text_says_so_and_points_to_awc_space() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume(&sandbox);
    volume.fill_to(40 * MIB);
    let daemon = watching(&volume).reserve(&volume, RESERVE).start(&sandbox);
    for command in ["status", "explain"] {
        eventually("nobody is blamed", || {
            let text = words(&daemon, &[command]);
            text.contains("Nobody that awcd has seen accounts for the shortage of space")
                && text.contains(&format!("awc space {}", volume.name()))
        });
    }
}
