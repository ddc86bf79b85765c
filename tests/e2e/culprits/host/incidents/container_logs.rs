//! Tests that a container answers for its stdout, which its runtime's shim writes to the disk.

use super::container::{Container, DOCKER_CONTAINERS, PODS, policy};
use super::server::{
    NORMAL_FREE, RESERVE, Server, has_stopped, logger, sh, volume_with, wait_for_more_logs,
};
use crate::support::number;
use awc_tests::{Fs, Job, MIB, NOBODY, Process, Sandbox, Volume, eventually, on_each_filesystem};
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

const SHIM: &str = "system.slice/containerd.service";

on_each_filesystem!(
    a_policy_freezes_a_container_for_its_log_and_not_a_logger,
    a_policy_freezes_a_pod_for_its_log_and_not_a_logger,
    without_a_policy_the_container_is_named_and_a_logger_is_not_frozen_in_its_place,
    a_log_that_a_user_writes_is_not_charged_to_the_container,
);

/// Starts a daemon that may freeze the tenant `innocent`, and whatever `policies` allows.
fn start<'a>(sandbox: &'a Sandbox, volume: &'a Volume, policies: &str) -> Server<'a> {
    Server::with(sandbox, volume, RESERVE, |builder| {
        let builder = builder.tenant("innocent", &sandbox.cgroup("innocent"));
        builder.config("freeze = true").config(policies)
    })
}

fn make_log_directory(volume: &Volume, container: &Container) -> PathBuf {
    let directory = volume.path().join(&container.log).with_file_name("");
    fs::create_dir_all(&directory).unwrap();
    directory
}

/// Runs `script` in the container, and a shim that copies its stdout to the container's log.
fn run_with_shim(server: &Server<'_>, container: &Container, script: &str) -> (Process, Job) {
    let (sandbox, volume) = (server.sandbox, server.volume);
    make_log_directory(volume, container);
    let (from_container, to_shim) = std::io::pipe().unwrap();
    let inside = sandbox.cgroup(&container.cgroup);
    let process = inside.spawn(sh(volume, script).stdout(to_shim));
    let mut cat = sh(volume, &format!("exec cat >> {}", container.log));
    sandbox
        .cgroup(SHIM)
        .enter_before_exec(cat.stdin(from_container));
    (process, Job::start(sandbox, &mut cat))
}

fn is_frozen_for_its_log(sandbox: &Sandbox, fs: Fs, container: &Container, pattern: &str) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE);
    let server = start(sandbox, &volume, &policy(sandbox, pattern, "freeze"));
    let innocent = server.spawn("innocent", &logger("innocent.log", 16));
    wait_for_more_logs(&innocent);

    let (_yes, mut shim) = run_with_shim(&server, container, "exec yes");
    eventually("the container stops", || {
        assert_eq!(shim.process.exited(), None, "the volume filled");
        has_stopped(&sandbox.cgroup(&container.cgroup))
    });
    let standing = server.daemon.wait_until_frozen(&container.tenant);
    assert_eq!(standing["reason"], "volume_bytes");
    wait_for_more_logs(&innocent);
    assert_eq!(shim.process.exited(), None, "the volume filled");
    assert!(!has_stopped(&sandbox.cgroup(SHIM)));
    assert!(!server.daemon.log().contains("tenant=innocent action="));
}

fn a_policy_freezes_a_container_for_its_log_and_not_a_logger(sandbox: &Sandbox, fs: Fs) {
    is_frozen_for_its_log(sandbox, fs, &Container::of_docker(), DOCKER_CONTAINERS);
}

fn a_policy_freezes_a_pod_for_its_log_and_not_a_logger(sandbox: &Sandbox, fs: Fs) {
    is_frozen_for_its_log(sandbox, fs, &Container::in_a_pod(), PODS);
}

fn without_a_policy_the_container_is_named_and_a_logger_is_not_frozen_in_its_place(
    sandbox: &Sandbox,
    fs: Fs,
) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE);
    let (server, container) = (start(sandbox, &volume, ""), Container::of_docker());
    let innocent = server.spawn("innocent", &logger("innocent.log", 128));
    wait_for_more_logs(&innocent);

    // The container slows down near level 3, so that the logger grows at every level from there on.
    let script = "yes | head -c 256M; while yes | head -c 4M; do sleep 0.02; done";
    let (_yes, shim) = run_with_shim(&server, &container, script);
    shim.wait_for("No space left on device");
    server.daemon.wait_for_level(&volume, "EMERGENCY");
    assert_eq!(server.daemon.containment_actions("freeze"), 0.0);
    server.wait_for_blame(&container.tenant, "bytes");
    assert_eq!(server.daemon.containment_actions("freeze"), 0.0);
}

fn a_log_that_a_user_writes_is_not_charged_to_the_container(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE);
    let (server, container) = (Server::start(sandbox, &volume), Container::of_docker());
    let _running = run_with_shim(&server, &container, "yes | head -c 8M; exec sleep 600");
    server.wait_for_growth(&container.tenant, "grown_bytes", 7 * MIB);

    let directory = make_log_directory(&volume, &container);
    chown(&directory, Some(NOBODY), None).unwrap();
    let mut user = sh(&volume, "yes | head -c 32M > other-json.log");
    user.current_dir(directory).uid(NOBODY).gid(NOBODY);
    sandbox.cgroup("user.service").run(&mut user);

    server.wait_for_growth("user.service", "grown_bytes", 31 * MIB);
    let charged = server.daemon.tenant(&container.tenant);
    assert!(
        number(&charged["grown_bytes"]) < (9 * MIB) as f64,
        "{charged:#}"
    );
}
