//! Tests that the operator is told when the config would stop nobody.

use super::container::{Container, DOCKER_CONTAINERS, in_sandbox, policy};
use super::server::{NORMAL_FREE, RESERVE, Server, volume_with};
use crate::support::{items, mentions};
use awc_tests::{Daemon, Fs, MIB, Sandbox, eventually, on_each_filesystem};
use serde_json::{Value, json};

const SOMEBODY: &str = "a tenant that adds data is stopped";
const NOBODY: &str = "nobody can be stopped";

on_each_filesystem!(the_emergency_warning_promises_a_stop_only_if_somebody_can_be_stopped);

fn the_emergency_warning_promises_a_stop_only_if_somebody_can_be_stopped(
    sandbox: &Sandbox,
    fs: Fs,
) {
    let volume = volume_with(sandbox, fs, 32 * MIB);
    let cgroup = sandbox.cgroup("runner");
    let _runner = cgroup.spawn(awc_tests::tool("sleep").arg("600"));
    for (freeze, said, not_said) in [(false, NOBODY, SOMEBODY), (true, SOMEBODY, NOBODY)] {
        let server = Server::with(sandbox, &volume, RESERVE, |builder| {
            builder
                .tenant("runner", &cgroup)
                .config(&format!("freeze = {freeze}"))
        });
        let warnings = || server.daemon.awc(&["status"])["containment"]["warnings"].take();
        eventually(&format!("the warning says that {said}"), || {
            mentions(&warnings(), said) && server.daemon.log().contains(said)
        });
        assert!(!mentions(&warnings(), not_said));
        assert!(!server.daemon.log().contains(not_said));
    }
}

#[test]
fn a_pattern_among_a_tenants_cgroups_is_refused() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let cgroups = json!([in_sandbox(&sandbox, DOCKER_CONTAINERS)]);
    let entry = format!("[[tenants]]\nname = \"containers\"\ncgroups = {cgroups}");
    let mut daemon = Daemon::builder().watch(&[]).config(&entry).spawn(&sandbox);
    assert_eq!(daemon.wait().code(), Some(1));
    for words in ["tenants[0].cgroups", DOCKER_CONTAINERS, "[[policies]]"] {
        assert!(daemon.log().contains(words), "no {words:?}");
    }
}

/// Whether a check of `awc doctor` that has not passed mentions both `subject` and `problem`.
fn doctor_reports(daemon: &Daemon, subject: &str, problem: &str) -> bool {
    let output = daemon.client(&["doctor", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut gaps = items(&report["checks"])
        .iter()
        .filter(|check| check["ok"] == false);
    gaps.any(|check| mentions(check, subject) && mentions(check, problem))
}

#[test]
fn doctor_reports_an_entry_until_it_matches_a_cgroup() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume_with(&sandbox, Fs::Ext4, NORMAL_FREE);
    let misspelt = json!([in_sandbox(&sandbox, "postgres.service")]);
    let server = Server::with(&sandbox, &volume, RESERVE, |builder| {
        builder
            .config(&policy(&sandbox, DOCKER_CONTAINERS, "freeze"))
            .config(&format!("[[tenants]]\nname = \"db\"\ncgroups = {misspelt}"))
    });
    let is_reported = |entry| doctor_reports(&server.daemon, entry, "matches no cgroup");
    assert!(is_reported(DOCKER_CONTAINERS) && is_reported("postgres.service"));

    let _container = server.spawn(&Container::of_docker().cgroup, "exec sleep 600");
    eventually("the policy matches", || !is_reported(DOCKER_CONTAINERS));
    assert!(is_reported("postgres.service"));
}

#[test]
fn doctor_reports_a_volume_on_which_nobody_can_be_stopped() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume_with(&sandbox, Fs::Ext4, NORMAL_FREE);
    let container = sandbox.cgroup(&Container::of_docker().cgroup);
    let _running = container.spawn(awc_tests::tool("sleep").arg("600"));
    for (key, is_reported) in [("protect", true), ("freeze", false)] {
        let server = Server::with(&sandbox, &volume, RESERVE, |builder| {
            builder.config(&policy(&sandbox, DOCKER_CONTAINERS, key))
        });
        let found = doctor_reports(&server.daemon, volume.name(), NOBODY);
        assert_eq!(found, is_reported, "with {key} = true");
    }
}
