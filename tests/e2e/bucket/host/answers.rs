//! Tests the daemon against slow, full and unusual S3 servers, which a proxy in front of a real
//! server imitates.

use super::*;
use awc_tests::Process;
use std::time::Duration;

#[test]
fn a_slow_link_carries_an_upload_and_a_download() {
    /// The time that each transfer takes. It is longer than a request may be idle by default, and
    /// shorter than `cache.fetch_deadline`.
    const EACH: Duration = Duration::from_secs(33);
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let downlink = s3.another_proxy();
    let (writer, reader) = (
        start(&sandbox, s3.daemon()),
        start(&sandbox, downlink.daemon()),
    );
    run(&mut import(&sandbox, &writer, "small", 50_000));

    s3.proxy
        .inject(Fault::Slow(EACH), "PUT /awc/test/tenants/default/packs/");
    downlink.inject_once(Fault::Slow(EACH), "/packs/");
    let mut download = Process::spawn(&mut reader.client(&["verify", "small"]));
    run(&mut import(&sandbox, &writer, "large", 6 * MIB));
    assert!(download.wait().success());
    assert_eq!(downlink.matched_requests(), 1);
    reader.awc(&["verify", "large"]);
}

#[test]
fn a_full_bucket_and_one_without_conditional_writes_fail_at_once() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let daemon = start(&sandbox, s3.daemon());
    for (status, directory, words) in [
        (507, "snapshots", "the store has no space"),
        (501, "uploads", "conditional writes"),
    ] {
        // The fault is injected only once, so the import would succeed if the daemon retried.
        let request = format!("PUT /awc/test/tenants/default/{directory}/");
        s3.proxy.inject_once(Fault::Status(status), &request);
        assert_fails_with(&mut import(&sandbox, &daemon, "base", 1000), words);
        assert!(!s3.has("packs"), "{status}");
    }
}

#[test]
fn a_server_that_answers_403_for_a_missing_key_works_and_a_real_403_is_an_error() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let daemon = start(&sandbox, s3.daemon());
    s3.proxy.inject(Fault::ForbidMissing, "");
    run(&mut import(&sandbox, &daemon, "base-2", 1000));
    assert_fails_with(
        &mut daemon.client(&["verify", "base"]),
        "there is no snapshot",
    );
    let mounted = daemon.awc(&["mount", "base-2", "--name", "job"]);
    fs::write(format!("{}/new", mounted["path"].as_str().unwrap()), "new").unwrap();
    daemon.awc(&["checkpoint", "job"]);
    daemon.awc(&["gc"]);

    for denied in ["/names/base-2", "GET "] {
        s3.proxy.inject(Fault::Status(403), denied);
        assert_fails_with(
            &mut daemon.client(&["verify", "base-2"]),
            "access is denied",
        );
    }
}

#[test]
fn gc_says_when_versioning_keeps_what_it_deletes() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let daemon = start(&sandbox, s3.daemon());
    let collect = |name| {
        run(&mut import(&sandbox, &daemon, name, 1000));
        daemon.awc(&["snapshot", "rm", name]);
        run(&mut daemon.client(&["gc"]))
    };
    assert!(!collect("before").contains("versioning"));
    assert!(!daemon.log().contains("versioning"));

    s3.enable_versioning();
    let report = collect("after");
    assert!(report.contains("deleting frees no space"), "{report}");
    assert_eq!(daemon.awc(&["gc", "--dry-run"])["versioned"], true);
    awc_tests::eventually("the log warns", || daemon.log().contains("versioning"));
}
