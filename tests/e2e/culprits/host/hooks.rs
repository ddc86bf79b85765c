//! Tests the hooks of policies, with a shell script as the operator's program.

use crate::culprits::*;
use crate::support::items;
use serde_json::json;
use std::fs;

fn policy(cgroup: &Cgroup, hook: &[&str]) -> String {
    let (cgroups, hook) = (json!([cgroup.name()]), json!(hook));
    format!("[[policies]]\ncgroups = {cgroups}\nhook = {hook}")
}

fn wait_for_runs(daemon: &Daemon, outcome: &str, runs: f64) {
    eventually("the hook's outcome is counted", || {
        (daemon.scrape()).sum("awc_hook_runs_total", &[("outcome", outcome)]) == runs
    });
}

#[test]
fn a_hook_runs_once_for_each_incident_with_the_details_and_nothing_of_the_daemon() {
    const NAME: &str = "$(id) hog.service";
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, out) = (volume(&sandbox), sandbox.path().join("hook.out"));
    let (hog, other) = (sandbox.cgroup(NAME), sandbox.cgroup("other.service"));
    let script = "fds=$(ls /proc/self/fd); { env; echo fds $fds; echo nice $(nice); \
                  echo oom $(cat /proc/$$/oom_score_adj); grep SigBlk /proc/self/status; } >>\"$0\"";
    let daemon = (watching(&volume).env("AWS_SECRET_ACCESS_KEY", "hunter2"))
        .config("pressure.relax_after = \"100ms\"")
        .reserve(&volume, RESERVE)
        .config(&policy(
            &hog,
            &["/bin/sh", "-c", script, out.to_str().unwrap()],
        ))
        .config(&policy(&hog, &["/no/such/program"]))
        .config(&policy(&other, &["/bin/true"]))
        .start(&sandbox);
    fs::write(format!("/proc/{}/oom_score_adj", daemon.id()), "7").unwrap();

    drop(grow(&hog, &volume, "log", 32));
    wait_for_runs(&daemon, "succeeded", 1.0);
    wait_for_runs(&daemon, "failed", 1.0);
    let seen = fs::read_to_string(&out).unwrap();
    for line in [
        &format!("AWC_TENANT={NAME}"),
        &format!("AWC_CGROUP={}", hog.name()),
        &format!("AWC_VOLUME={}", volume.name()),
        "AWC_RESOURCE=bytes",
        "AWC_SHARE=1.00",
        "AWC_LEVEL=CACHE_EVICTION",
        // The fourth is the directory that `ls` is reading.
        "fds 0 1 2 3",
        "nice 0",
        "oom 0",
        "SigBlk:\t0000000000000000",
    ] {
        assert!(seen.lines().any(|own| own == line), "{line} in {seen}");
    }
    assert!(!seen.contains("hunter2"), "{seen}");
    let events = daemon.awc(&["events", "--kind=containment"]);
    let hooks = (items(&events["events"]).iter()).filter(|event| event["action"] == "hook");
    assert_eq!(hooks.filter(|event| event["tenant"] == NAME).count(), 2);
    eventually("the log has the failure", || {
        daemon.log().contains("/no/such/program")
    });

    drop(grow(&hog, &volume, "log", 20));
    daemon.wait_for_level(&volume, "PREFETCH_DISABLED");
    fs::remove_file(volume.path().join("log")).unwrap();
    volume.sync();
    daemon.wait_for_level(&volume, "NORMAL");
    assert_eq!(fs::read_to_string(&out).unwrap(), seen);
    drop(grow(&hog, &volume, "log", 32));
    wait_for_runs(&daemon, "succeeded", 2.0);
}

#[test]
fn a_dry_run_only_reports_the_hook() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, out) = (volume(&sandbox), sandbox.path().join("hook.out"));
    let hog = sandbox.cgroup("hog.service");
    let daemon = (watching(&volume).config("pressure.dry_run = true"))
        .reserve(&volume, RESERVE)
        .config(&policy(&hog, &["/bin/touch", out.to_str().unwrap()]))
        .start(&sandbox);
    drop(grow(&hog, &volume, "log", 32));
    wait_for_runs(&daemon, "dry_run", 1.0);
    assert!(words(&daemon, &["explain"]).contains("(dry run) would_hook hog.service"));
    assert!(!out.exists());
}
