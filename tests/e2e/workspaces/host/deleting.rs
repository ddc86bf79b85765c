//! Tests which changes make `awc rm` refuse, and that it deletes nothing outside the workspace or
//! still in use.

use crate::workspaces::rig::{ALICE, Rig, read, text};
use awc_tests::{Process, Sandbox, tool};
use nix::fcntl::{OFlag, openat};
use nix::mount::{MsFlags, mount, umount};
use nix::sys::stat::{Mode, mkdirat};
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Stdio;

fn bind(from: &Path, to: &Path) {
    mount(Some(from), to, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
}

#[test]
fn every_kind_of_change_stops_rm_and_reading_does_not() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    for (name, script) in [
        ("deleted", "rm notes"),
        ("mode", "chmod 600 notes"),
        ("root", "chmod 700 ."),
    ] {
        let job = rig.mount(ALICE, name);
        rig.sh(ALICE, name, script);
        rig.refused(ALICE, &["rm", name], 1, "awc checkpoint");
        assert!(job.join("src").exists(), "the refusal unmounted it");
    }

    rig.mount(ALICE, "index");
    rig.sh(ALICE, "index", "echo more >>link");
    rig.awc(ALICE, &["unmount", "index"]);
    fs::remove_file(rig.home("index").join("upper/link")).unwrap();
    rig.refused(ALICE, &["rm", "index"], 1, "--discard");

    rig.mount(ALICE, "read");
    rig.sh(ALICE, "read", "grep -r main .; touch scratch; rm scratch");
    assert_eq!(rig.awc(ALICE, &["rm", "read"])["discarded"], false);
    rig.refused(ALICE, &["rm", "read"], 1, "no workspace read");
    rig.refused(ALICE, &["rm", "../bob"], 65, "not a valid name");
}

#[test]
fn rm_survives_any_depth_and_leaves_what_is_outside() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let (job, outside) = (rig.mount(ALICE, "job"), sandbox.new_dir("outside"));
    fs::write(outside.join("precious"), "kept").unwrap();
    symlink(&outside, job.join("symlink")).unwrap();
    fs::create_dir(job.join("point")).unwrap();
    let mut level = OwnedFd::from(File::open(&job).unwrap());
    for _ in 0..25_000 {
        mkdirat(&level, "d", Mode::empty()).unwrap();
        level = openat(&level, "d", OFlag::O_CLOEXEC, Mode::empty()).unwrap();
    }
    drop(level);

    bind(&outside, &job.join("point"));
    rig.refused(ALICE, &["rm", "job", "--discard"], 1, "mounted inside it");
    umount(&job.join("point")).unwrap();
    let in_upper = rig.home("job").join("upper/point");
    bind(&outside, &in_upper);
    rig.refused(ALICE, &["rm", "job", "--discard"], 1, "cross-device");
    rig.wait_for_state("job", "deleting");
    rig.refused(ALICE, &["mount", "--name=job"], 1, "partly deleted");
    umount(&in_upper).unwrap();

    rig.daemon.restart();
    awc_tests::eventually("the deletion is finished", || rig.list(ALICE).is_empty());
    assert!(!rig.home("job").exists());
    assert_eq!(read(outside.join("precious")), "kept");
}

#[test]
fn a_container_that_still_has_the_workspace_keeps_it() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let (job, inside) = (rig.mount(ALICE, "job"), sandbox.new_dir("container"));
    let go = sandbox.path().join("go");
    let script = "mount --bind $1 $2; echo ready; until [ -e $3 ]; do sleep 0.02; done
                  cp $2/src/main.c $2/late";
    let mut container = tool("unshare");
    container.args([
        "--mount",
        "sh",
        "-ec",
        script,
        "sh",
        text(&job),
        text(&inside),
        text(&go),
    ]);
    let mut container = Process::spawn(container.stdout(Stdio::piped()));
    container.first_line();

    for args in [
        &["unmount", "job"][..],
        &["rm", "job"],
        &["mount", "--name=job"],
    ] {
        rig.refused(ALICE, args, 1, "still in use");
    }
    rig.wait_for_state("job", "detached");
    rig.daemon.restart();
    rig.wait_for_state("job", "detached");
    fs::write(go, "").unwrap();
    assert!(container.wait().success());
    rig.awc(ALICE, &["mount", "--name=job"]);
    assert_eq!(read(job.join("late")), "main");
}
