//! Tests that `[[policies]]` make discovered tenants freezable, or protect them, each on its own.

use super::container::{Container, DOCKER_CONTAINERS, policy};
use super::server::{
    NORMAL_FREE, RESERVE, Server, has_stopped, logger, volume_with, wait_for_more_logs,
};
use awc_tests::{Fs, Sandbox, eventually, on_each_filesystem};

on_each_filesystem!(
    a_container_that_starts_later_is_frozen_alone_and_stays_so_until_it_is_thawed,
    a_protected_tenant_is_never_frozen,
);

fn fill(file: &str) -> String {
    format!("exec dd if=/dev/zero of={file} bs=1M")
}

fn a_container_that_starts_later_is_frozen_alone_and_stays_so_until_it_is_thawed(
    sandbox: &Sandbox,
    fs: Fs,
) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE);
    let mut server = Server::with(sandbox, &volume, RESERVE, |builder| {
        builder.config(&policy(sandbox, DOCKER_CONTAINERS, "freeze"))
    });
    let (hog, sibling) = (Container::of_docker(), Container::of_docker());
    let siblings_logger = server.spawn(&sibling.cgroup, &logger("sibling.log", 4));
    let hogs_logger = server.spawn(&hog.cgroup, &logger("hog.log", 1));
    wait_for_more_logs(&siblings_logger);

    let mut dd = server.spawn(&hog.cgroup, &fill("dump"));
    let cgroup = sandbox.cgroup(&hog.cgroup);
    eventually("the container stops", || {
        assert_eq!(dd.process.exited(), None, "the volume filled");
        has_stopped(&cgroup)
    });
    let standing = server.daemon.wait_until_frozen(&hog.tenant);
    assert_eq!(standing["reason"], "volume_bytes");
    wait_for_more_logs(&siblings_logger);
    assert_eq!(server.daemon.containment_actions("freeze"), 1.0);

    server.daemon.restart();
    let taken_over = server.daemon.wait_until_frozen(&hog.tenant);
    assert_eq!(taken_over["message"], standing["message"]);
    wait_for_more_logs(&siblings_logger);
    assert!(has_stopped(&cgroup));

    drop(dd);
    server.daemon.awc(&["tenant", "thaw", &hog.tenant]);
    assert!(!has_stopped(&cgroup));
    wait_for_more_logs(&hogs_logger);
    assert_ne!(server.daemon.standing(&hog.tenant)["frozen"], true);
}

fn a_protected_tenant_is_never_frozen(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE);
    let (by_policy, by_name) = (Container::of_docker(), Container::of_docker());
    let server = Server::with(sandbox, &volume, RESERVE, |builder| {
        builder
            .config(&policy(sandbox, DOCKER_CONTAINERS, "freeze"))
            .config(&policy(sandbox, &by_policy.cgroup, "protect"))
            .tenant("db", &sandbox.cgroup(&by_name.cgroup))
            .config("protect = true")
    });

    let writers = [by_policy, by_name].map(|it| server.spawn(&it.cgroup, &fill(&it.tenant)));
    for dd in &writers {
        eventually("the writer runs until the volume is full", || {
            assert_eq!(server.daemon.containment_actions("freeze"), 0.0);
            dd.output().contains("No space left on device")
        });
    }
    server.daemon.wait_for_level(&volume, "EMERGENCY");
    assert_eq!(server.daemon.containment_actions("freeze"), 0.0);
}
