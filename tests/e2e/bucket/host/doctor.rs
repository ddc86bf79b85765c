//! Tests what `awc doctor` reports about a store.

use super::*;
use std::os::unix::process::CommandExt;

/// Runs `doctor`. Returns each check of the store as a text such as `ok write`, and the whole
/// report.
#[track_caller]
fn verdicts(doctor: &mut Command) -> (Vec<String>, String) {
    let output = doctor.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    let verdicts = Vec::from_iter(checks.filter_map(|check| {
        let name = check["name"].as_str()?.strip_prefix("store")?;
        let verdict = match (check["ok"] == true, check["required"] == true) {
            (true, _) => "ok",
            (false, false) => "warn",
            (false, true) => "FAIL",
        };
        assert_eq!(check["fix"].is_null(), check["ok"] == true, "{check}");
        Some(format!("{verdict} {}", name.trim_start_matches(':')))
    }));
    if verdicts.iter().any(|verdict| verdict.starts_with("FAIL")) {
        assert_eq!(output.status.code(), Some(1));
    }
    (verdicts, report.to_string())
}

#[track_caller]
fn assert_one_gap(doctor: &mut Command, expected: &str, words: &str) {
    let (mut gaps, report) = verdicts(doctor);
    gaps.retain(|verdict| !verdict.starts_with("ok"));
    assert_eq!(gaps, [expected], "{report}");
    assert!(report.contains(words), "{report}");
}

#[test]
fn doctor_names_what_a_bucket_lacks_and_leaves_nothing_in_it() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let daemon = start(&sandbox, s3.daemon());
    let doctor = || daemon.client(&["doctor"]);
    let all = "reachable credentials missing write read range list conditional delete versioning";
    let (found, report) = verdicts(&mut doctor());
    assert_eq!(
        found,
        Vec::from_iter(all.split(' ').map(|name| format!("ok {name}"))),
        "{report}"
    );

    for (fault, request, gap, words) in [
        (Fault::Down, "", "FAIL reachable", "store.endpoint"),
        (Fault::Hold, "", "FAIL reachable", "did not answer within"),
        (
            Fault::Status(403),
            "list-type",
            "FAIL list",
            "s3:ListBucket",
        ),
        (Fault::Status(403), "PUT", "FAIL write", "s3:PutObject"),
        (
            Fault::Status(403),
            "DELETE",
            "FAIL delete",
            "s3:DeleteObject",
        ),
        (
            Fault::IgnoreConditions,
            "PUT",
            "FAIL conditional",
            "If-None-Match",
        ),
        (
            Fault::IgnoreRange,
            "GET /awc/test/",
            "warn range",
            "ignores ranges",
        ),
        (Fault::ForbidMissing, "", "warn missing", "s3:prefix"),
    ] {
        s3.proxy.inject(fault, request);
        assert_one_gap(&mut doctor(), gap, words);
        assert!(!s3.has("probes"), "{fault:?}");
    }
    s3.proxy.clear_fault();

    let wrong = start(&sandbox, s3.daemon().env("AWS_SECRET_ACCESS_KEY", "wrong"));
    assert_one_gap(
        &mut wrong.client(&["doctor"]),
        "FAIL credentials",
        "awcd.env",
    );

    s3.enable_versioning();
    assert_one_gap(
        &mut doctor(),
        "warn versioning",
        "NoncurrentVersionExpiration",
    );
    let versions = run(&mut S3::curl(s3.address(), "?versions="));
    assert!(versions.contains("<Key>ready<"), "{versions}");
    assert!(!versions.contains("probes/"), "{versions}");
}

#[test]
fn doctor_tests_a_local_store_only_for_the_operator_of_a_running_daemon() {
    const TENANT: u32 = 61_001;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let tenant = format!("tenants = [{{ name = \"ann\", uids = [{TENANT}] }}]");
    let mut daemon = start(&sandbox, Daemon::builder().config(&tenant));
    let (found, report) = verdicts(&mut daemon.client(&["doctor"]));
    assert!(
        found.len() == 8 && found.iter().all(|one| one.starts_with("ok")),
        "{report}"
    );
    let probes = daemon.state_dir().join("store/tenants/default/probes");
    assert_eq!(fs::read_dir(probes).unwrap().count(), 0);

    let mut doctor = daemon.client(&["doctor"]);
    assert_one_gap(doctor.uid(TENANT).gid(TENANT), "warn ", "only the operator");
    assert!(daemon.terminate().success());
    assert_one_gap(
        &mut daemon.client(&["doctor"]),
        "warn ",
        "only a running awcd",
    );
}
