//! Tests how many round trips to the store a mount waits for, and in what order. The proxy holds
//! every request, and lets them go in waves. So a mount that needed one more round trip would hang.

use super::*;
use awc_tests::{Proxy, eventually};
use std::path::Path;

const PREFIX: &str = "/awc/test/tenants/default";

/// Waits until the proxy holds these requests, such as `GET names/`. One that is given twice must
/// be held twice.
#[track_caller]
fn wait_for(proxy: &Proxy, requests: &[&str]) {
    eventually(&format!("the proxy holds {requests:?}"), || {
        let held = proxy.matched_lines();
        requests.iter().all(|request| {
            let start = match request.split_once(' ').unwrap() {
                (method, "identity") => format!("{method} /awc/test/identity"),
                (method, key) => format!("{method} {PREFIX}/{key}"),
            };
            let count = held.iter().filter(|line| line.starts_with(&start)).count();
            count >= requests.iter().filter(|same| *same == request).count()
        })
    });
}

/// Lets one wave go, once it has these requests. It must have none with the text `too_early`.
#[track_caller]
fn release(proxy: &Proxy, requests: &[&str], too_early: &str) {
    wait_for(proxy, requests);
    let wave = proxy.release_held();
    assert!(
        !wave.iter().any(|line| line.contains(too_early)),
        "{wave:?}"
    );
}

/// A tree whose metadata has several pages.
fn import_tree(sandbox: &Sandbox, daemon: &Daemon) {
    let tree = sandbox.new_dir("tree");
    fs::write(tree.join("first"), "text").unwrap();
    for number in 0..1500 {
        File::create(tree.join(format!("empty-{number}"))).unwrap();
    }
    daemon.awc(&["import", tree.to_str().unwrap(), "--name=base"]);
}

/// The scenarios share one test, because the S3 server takes seconds to start.
#[test]
fn a_mount_waits_for_four_round_trips_and_a_failed_one_leaves_nothing() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let proxy = s3.another_proxy();
    let other = start(&sandbox, s3.daemon());
    import_tree(&sandbox, &other);
    // The first mount gives the store its identity.
    other.awc(&["mount", "base", "--name=look", "--read-only"]);
    other.awc(&["rm", "look"]);

    let unlearned = proxy.daemon().config("cache.learned_prefetch = false");
    let mut daemon = start(&sandbox, unlearned);
    a_cold_mount(&proxy, &daemon);
    a_mount_with_a_used_name(&proxy, &daemon);
    a_kill_between_the_pin_and_the_record(&s3, &proxy, &mut daemon);
    a_removal_just_before_the_pin(&s3, &proxy, &daemon, &other);
}

/// Mounts the workspace `job`, and returns its path. `later_waves` must release the second and the
/// third wave of requests. `while_leasing` runs while the proxy holds the lease record's write.
fn mount_in_four_waves(
    proxy: &Proxy,
    daemon: &Daemon,
    later_waves: impl FnOnce(),
    while_leasing: impl FnOnce(),
) -> String {
    proxy.inject(Fault::Hold, "");
    std::thread::scope(|scope| {
        // The requests are let go after a failure too, or the scope would wait for them.
        let _lift = Lift(proxy);
        let mut awc = daemon.client(&["mount", "base", "--name=job"]);
        let mount = scope.spawn(move || run(&mut awc));
        release(proxy, &["GET names/", "GET identity", "GET leases/"], "PUT");
        later_waves();
        wait_for(proxy, &["PUT leases/"]);
        while_leasing();
        assert!(!mount.is_finished());
        proxy.release_held();
        eventually("the mount ends", || mount.is_finished());
        mount.join().unwrap().trim().into()
    })
}

fn lease_write() -> String {
    format!("PUT {PREFIX}/leases/")
}

fn a_cold_mount(proxy: &Proxy, daemon: &Daemon) {
    let later_waves = || {
        release(proxy, &["PUT pins/", "GET snapshots/"], "/removed/");
        let third = [
            "GET removed/",
            "GET uploads/",
            "PUT pins/",
            "GET packs/",
            "GET packs/",
        ];
        release(proxy, &third, &lease_write());
    };
    let path = mount_in_four_waves(proxy, daemon, later_waves, || {
        let listed = || daemon.awc(&["ls", "--workspaces"])["workspaces"][0]["state"].take();
        eventually("the upper is made meanwhile", || !listed().is_null());
        assert_eq!(listed(), "unmounted");
    });
    let file = Path::new(&path).join("first");
    assert_eq!(fs::read_to_string(file).unwrap(), "text");
    daemon.awc(&["rm", "job"]);
}

/// The search for the name's newest lease record takes three round trips, beside the others.
fn a_mount_with_a_used_name(proxy: &Proxy, daemon: &Daemon) {
    let later_waves = || {
        let second = ["PUT pins/", "GET snapshots/", "GET newest/"];
        release(proxy, &second, "/leases/");
        let third = [&["GET removed/", "GET uploads/"][..], &["GET leases/"; 8]];
        release(proxy, &third.concat(), &lease_write());
    };
    mount_in_four_waves(proxy, daemon, later_waves, || {});
    daemon.awc(&["rm", "job"]);
}

struct Lift<'a>(&'a Proxy);

impl Drop for Lift<'_> {
    fn drop(&mut self) {
        self.0.clear_fault();
    }
}

fn is_anything_left(s3: &S3, daemon: &Daemon) -> bool {
    let mut local = fs::read_dir(daemon.state_dir().join("workspaces/default")).unwrap();
    local.next().is_some() || s3.has("pins")
}

fn a_kill_between_the_pin_and_the_record(s3: &S3, proxy: &Proxy, daemon: &mut Daemon) {
    let lowers = daemon.state_dir().join("lowers");
    let has_lower = || fs::read_dir(&lowers).unwrap().next().is_some();
    daemon.restart();
    eventually("the unused lower has gone", || !has_lower());
    proxy.inject(Fault::Hold, "/removed/");
    let _mount = awc_tests::Process::spawn(&mut daemon.client(&["mount", "base", "--name=killed"]));
    wait_for(proxy, &["GET removed/"]);
    assert!(s3.has("pins"));
    eventually("the lower is mounted meanwhile", has_lower);
    daemon.restart();
    proxy.clear_fault();
    eventually("the pin has gone", || !is_anything_left(s3, daemon));
    daemon.awc(&["mount", "base", "--name=killed"]);
    daemon.awc(&["rm", "killed"]);
}

fn a_removal_just_before_the_pin(s3: &S3, proxy: &Proxy, daemon: &Daemon, other: &Daemon) {
    proxy.inject(Fault::Hold, &format!("PUT {PREFIX}/pins/"));
    std::thread::scope(|scope| {
        let _lift = Lift(proxy);
        let mut awc = daemon.client(&["mount", "base", "--name=late"]);
        scope.spawn(move || assert_fails_with(&mut awc, "no snapshot"));
        wait_for(proxy, &["PUT pins/"]);
        other.awc(&["snapshot", "rm", "base"]);
    });
    eventually("the pin has gone", || !is_anything_left(s3, daemon));
    assert!(!s3.has("leases%2Flate"));
}
