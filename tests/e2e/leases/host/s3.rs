//! Tests leases and `awc gc` with two hosts that share a SeaweedFS server, each through its own
//! proxy. The server takes seconds to start, so each test runs several scenarios on it.

use crate::leases::{BRISK, import, lease, listed, mount, read, refused, snapshot, start, write};
use awc_tests::{Daemon, Fault, Proxy, S3, Sandbox, eventually, eventually_some};
use std::process::{Child, Stdio};

const PREFIX: &str = "/awc/test/tenants/default";

struct Fleet<'a> {
    sandbox: &'a Sandbox,
    a: Daemon,
    b: Daemon,
    /// The proxy between host `a` and the server.
    proxy: &'a Proxy,
    s3: &'a S3,
}

fn on_two_hosts(toml: &str, scenes: &[fn(&mut Fleet<'_>)]) {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let (sandbox, s3) = (&sandbox, &s3);
    let proxy = &s3.another_proxy();
    let toml = format!("quota.max_mount_rate_per_second = 0\n{toml}");
    let (a, b) = (
        start(sandbox, proxy.daemon(), &toml),
        start(sandbox, s3.daemon(), &toml),
    );
    import(sandbox, &a, "base");
    let mut fleet = Fleet {
        sandbox,
        a,
        b,
        proxy,
        s3,
    };
    scenes.iter().for_each(|scene| scene(&mut fleet));
}

fn spawn(daemon: &Daemon, args: &[&str]) -> Child {
    let mut awc = daemon.client(args);
    awc.stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Starts a command on host `a`, and returns once the proxy is holding its `method` request for
/// `key`.
fn paused_at(fleet: &Fleet<'_>, method: &str, key: &str, args: &[&str]) -> Child {
    fleet
        .proxy
        .inject(Fault::Hold, &format!("{method} {PREFIX}/{key}"));
    let command = spawn(&fleet.a, args);
    eventually("the request is held", || fleet.proxy.matched_requests() > 0);
    command
}

#[test]
fn one_host_wins_each_lease_whatever_the_server_does() {
    on_two_hosts("", &[races, lost_replies_and_conflicts, ignored_conditions]);
}

#[test]
fn a_host_that_was_away_keeps_its_bytes_and_cannot_publish() {
    let toml = format!("{BRISK}\nlease.disconnected_grace_seconds = 2");
    on_two_hosts(&toml, &[paused_holder, doubt_and_revocation]);
}

#[test]
fn gc_spares_what_is_in_use_however_long_it_is_paused() {
    on_two_hosts(
        "",
        &[
            unmounted_base,
            paused_collector,
            paused_import,
            retry_from_another_host,
        ],
    );
}

fn races(Fleet { a, b, .. }: &mut Fleet<'_>) {
    for round in 0..100u64 {
        // Every fourth round races to create a workspace. The others race for its released lease.
        let name = format!("race{}", round / 4);
        let args = ["mount", "--name", &name, "base"];
        let args = &args[..if round % 4 == 0 { 4 } else { 3 }];
        let hosts = if round % 3 == 0 {
            [&*a, &*b]
        } else {
            [&*b, &*a]
        };
        let outputs = hosts
            .map(|host| spawn(host, args))
            .map(|racer| racer.wait_with_output().unwrap());
        let winner = usize::from(outputs[1].status.success());
        let said = String::from_utf8_lossy(&outputs[1 - winner].stderr);
        let was_told = said.contains("is in use on") || said.contains("exists in the store");
        assert!(
            outputs[winner].status.success() && was_told,
            "round {round}: {outputs:?}"
        );
        hosts[winner].awc(&["unmount", &name]);
        let released = eventually_some("it is released", || {
            Some(lease(a, &name)).filter(|lease| lease["state"] == "RELEASED")
        });
        assert_eq!(released["generation"], round % 4 + 1);
    }
}

fn lost_replies_and_conflicts(Fleet { a, b, proxy, .. }: &mut Fleet<'_>) {
    for (name, fault) in [("lost", Fault::LoseReply), ("conflict", Fault::Conflict)] {
        let records = format!("PUT {PREFIX}/leases/{name}/");
        proxy.inject_once(fault, &records);
        write(&mount(a, &["base", "--name", name]), "work", name);
        assert_eq!(
            (proxy.matched_requests(), &lease(b, name)["generation"]),
            (1, &1.into())
        );

        proxy.inject_once(fault, &records);
        let head = snapshot(&a.awc(&["checkpoint", name]));
        assert_eq!(
            (proxy.matched_requests(), &lease(b, name)["head"]),
            (1, &head.into())
        );
    }
    assert_eq!(b.awc(&["ls"])["snapshots"].as_array().unwrap().len(), 3);
}

fn ignored_conditions(Fleet { sandbox, b, s3, .. }: &mut Fleet<'_>) {
    let careless = s3.another_proxy();
    careless.inject(Fault::IgnoreConditions, "PUT");
    let c = start(sandbox, careless.daemon(), "");
    refused(
        &c,
        &["mount", "base", "--name=unsafe"],
        "ignores `If-None-Match`",
    );
    refused(&c, &["mount", "--name=race0"], "ignores `If-None-Match`");
    refused(&c, &["lease", "revoke", "lost"], "ignores `If-None-Match`");
    refused(b, &["lease", "show", "unsafe"], "no workspace unsafe");
    assert_eq!(
        read(&mount(&c, &["base", "--name=look", "--read-only"]), "from"),
        "base"
    );
}

fn paused_holder(fleet: &mut Fleet<'_>) {
    let (a, b) = (&fleet.a, &fleet.b);
    for name in ["taken", "reused"] {
        let base = import(fleet.sandbox, a, name);
        let job = mount(a, &[name, "--name", name]);
        write(&job, "work", "a's");
        let checkpoint = paused_at(
            fleet,
            "PUT",
            &format!("leases/{name}/"),
            &["checkpoint", name],
        );
        eventually("the lease expires", || lease(b, name)["state"] == "EXPIRED");
        write(&mount(b, &["--name", name]), "work", "b's");
        let mut head = snapshot(&b.awc(&["checkpoint", name]));
        if name == "reused" {
            b.awc(&["rm", name]);
            b.awc(&["snapshot", "rm", &head]);
            b.awc(&["snapshot", "rm", &base]);
            assert_eq!(b.awc(&["gc", "--abandon-after=0s"])["snapshots"], 1);
            mount(b, &["base", "--name", name]);
            head = snapshot(&listed(b, name));
        }

        fleet.proxy.clear_fault();
        let output = checkpoint.wait_with_output().unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("cannot publish"),
            "{output:?}"
        );
        refused(a, &["checkpoint", name], "--save-as");
        assert_eq!(lease(b, name)["head"], head);
        eventually("it knows", || listed(a, name)["lease"] == "lost");
        assert_eq!(read(&job, "work"), "a's");

        let rescue = format!("rescue-{name}");
        a.awc(&["checkpoint", name, "--save-as", &rescue]);
        a.awc(&["rm", name]);
        b.awc(&["gc"]);
        b.awc(&["verify", &rescue]);
        let saved = mount(b, &[&rescue, "--name", &rescue]);
        assert_eq!([read(&saved, "work"), read(&saved, "from")], ["a's", name]);
        assert_eq!(lease(b, name)["head"], head);
    }
}

fn doubt_and_revocation(Fleet { a, b, proxy, .. }: &mut Fleet<'_>) {
    let job = mount(a, &["base", "--name=job"]);
    write(&job, "work", "a's");
    let first = lease(b, "job")["expires"].take();
    eventually("it is renewed", || lease(b, "job")["expires"] != first);
    mount(a, &["base", "--name=idle"]);

    proxy.inject(Fault::Down, "");
    a.restart();
    eventually("the lease is doubtful", || {
        listed(a, "job")["lease"] == "doubtful"
    });
    let run = a
        .client(&["run", "job", "--", "cat", "work"])
        .output()
        .unwrap();
    assert_eq!(run.stdout, b"a's");
    assert!(
        String::from_utf8_lossy(&run.stderr).contains("is doubtful"),
        "{run:?}"
    );
    assert!(a.log().contains("is doubtful"));
    a.awc(&["unmount", "idle"]);
    eventually("the lease expires", || {
        lease(b, "job")["state"] == "EXPIRED"
    });

    proxy.clear_fault();
    eventually("it is held again", || listed(a, "job")["lease"] == "held");
    assert!(lease(b, "job")["generation"].as_u64() > Some(1));
    eventually("the other is released", || {
        lease(b, "idle")["state"] == "RELEASED"
    });

    assert_eq!(b.awc(&["lease", "revoke", "job"])["state"], "REVOKED");
    refused(a, &["checkpoint", "job"], "was revoked");
    a.awc(&["unmount", "job"]);
    assert_eq!(read(&mount(a, &["--name=job"]), "work"), "a's");
    a.awc(&["checkpoint", "job"]);
}

fn unmounted_base(Fleet { sandbox, a, b, .. }: &mut Fleet<'_>) {
    let base = import(sandbox, b, "old");
    write(&mount(a, &["old", "--name=stale"]), "work", "a's");
    a.awc(&["unmount", "stale"]);
    // After `b` has removed the workspace and the snapshot, only the store pin of `a`'s upper
    // protects the base from `gc`.
    b.awc(&["rm", "stale"]);
    b.awc(&["snapshot", "rm", "old"]);
    refused(b, &["mount", &base, "--name=late"], "no snapshot");
    let collected = b.awc(&["gc"]);
    assert_eq!(
        (&collected["packs"], &collected["kept"][0]["workspace"]),
        (&0.into(), &"stale".into())
    );
    assert_eq!(read(&mount(a, &["--name=stale"]), "from"), "old");
    a.awc(&["rm", "stale", "--discard"]);
    assert_eq!(b.awc(&["gc"])["snapshots"], 1);
}

fn paused_collector(fleet: &mut Fleet<'_>) {
    let (a, b) = (&fleet.a, &fleet.b);
    for name in ["reused", "junk"] {
        import(fleet.sandbox, b, name);
    }
    let job = mount(b, &["reused", "--name=job"]);
    for name in ["reused", "junk"] {
        b.awc(&["snapshot", "rm", name]);
    }
    let gc = paused_at(fleet, "DELETE", "snapshots/", &["gc"]);
    write(&job, "work", "b's");
    b.awc(&["checkpoint", "job", "--name=child"]);
    b.awc(&["rm", "job"]);
    fleet.proxy.clear_fault();
    assert!(gc.wait_with_output().unwrap().status.success());
    assert_eq!(b.awc(&["gc"])["snapshots"], 1);
    a.awc(&["verify", "child"]);
    assert_eq!(read(&mount(a, &["child", "--name=fork"]), "from"), "reused");
}

fn paused_import(fleet: &mut Fleet<'_>) {
    let tree = fleet.sandbox.new_dir("tree");
    write(&tree, "from", "slow");
    for (after, survives) in [("1h", true), ("0s", false)] {
        let import = ["import", tree.to_str().unwrap(), "--name", after];
        let import = paused_at(fleet, "PUT", "uploads/", &import);
        let collected = fleet.b.awc(&["gc", "--abandon-after", after]);
        assert_eq!(collected["unfinished_uploads"], u64::from(survives));
        fleet.proxy.clear_fault();
        assert_eq!(
            import.wait_with_output().unwrap().status.success(),
            survives
        );
        let verified = fleet.b.client(&["verify", after]).output().unwrap();
        assert_eq!(verified.status.success(), survives);
    }
}

fn retry_from_another_host(Fleet { a, b, .. }: &mut Fleet<'_>) {
    let retry = ["checkpoint", "keyed", "--idempotency-key=k"];
    write(&mount(a, &["base", "--name=keyed"]), "work", "first");
    let first = snapshot(&a.awc(&retry));
    a.awc(&["unmount", "keyed"]);
    let job = mount(b, &["--name=keyed"]);
    write(&job, "work", "second");
    let second = snapshot(&b.awc(&["checkpoint", "keyed"]));
    write(&job, "work", "third");
    refused(
        b,
        &[&retry[..], &["--name=other"]].concat(),
        "idempotency key",
    );
    assert_eq!(snapshot(&b.awc(&retry)), first);
    assert_eq!(lease(b, "keyed")["head"], second);
    refused(b, &["rm", "keyed"], "--discard");
}
