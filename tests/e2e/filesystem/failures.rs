//! A store that is damaged or hangs, and a daemon that is stopped while it does.

use super::{Rig, shell};
use awc_tests::{Process, eventually, run};
use nix::errno::Errno;
use nix::sys::signal::Signal;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;

/// Long enough to have blocks to itself.
const TREE: &str = "head -c 3M /dev/urandom >file";

fn packs(rig: &Rig) -> PathBuf {
    rig.daemon.state_dir().join("store/tenants/alice/packs")
}

/// Puts a FIFO in place of each pack, so that whoever opens one waits.
fn hang_store(rig: &Rig) {
    let script = "mkdir ../kept; for pack in *; do mv $pack ../kept; mkfifo $pack; done";
    run(&mut shell(&packs(rig), script));
}

fn mend_store(rig: &Rig) {
    run(&mut shell(&packs(rig), "mv ../kept/* .; rmdir ../kept"));
}

fn wait_until_it_hangs(rig: &Rig) {
    eventually("the daemon opens a pack", || {
        let threads = fs::read_dir(format!("/proc/{}/task", rig.daemon.id())).unwrap();
        let mut waits = threads.flat_map(|task| fs::read_to_string(task?.path().join("wchan")));
        waits.any(|wait| ["wait_for_partner", "fifo_open"].contains(&&*wait))
    });
}

#[test]
fn a_missing_pack_is_eio_until_it_returns_and_the_log_names_it() {
    let Some(rig) = Rig::new() else { return };
    let source = rig.dir("source", TREE);
    rig.import(&source);
    let file = rig.mount().join("file");
    fs::metadata(&file).unwrap();

    let pack = fs::read_dir(packs(&rig)).unwrap().next().unwrap().unwrap();
    let name = pack.file_name().into_string().unwrap();
    let (upload, _) = name.split_once('-').unwrap();
    let away = packs(&rig).with_file_name("away");
    fs::rename(packs(&rig), &away).unwrap();
    let error = fs::read(&file).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(Errno::EIO as i32));
    eventually("the log names the pack", || {
        let log = rig.daemon.log();
        log.lines()
            .any(|line| line.contains("a read in a workspace failed") && line.contains(upload))
    });

    fs::rename(away, packs(&rig)).unwrap();
    assert!(fs::read(file).unwrap() == fs::read(source.join("file")).unwrap());
}

#[test]
fn the_daemon_ends_while_it_or_a_tenant_waits_for_the_lower() {
    let Some(mut rig) = Rig::new() else { return };
    rig.import(&rig.dir("source", TREE));

    // Mounting looks up the snapshot's root, so here the daemon waits for itself.
    hang_store(&rig);
    let mut mount = rig.daemon.client(&["mount", "base", "--name", "first"]);
    mount.stderr(Stdio::null());
    let _mount = Process::spawn(mount.uid(super::ALICE).gid(super::ALICE));
    wait_until_it_hangs(&rig);
    rig.daemon.signal(Signal::SIGKILL);
    rig.daemon.wait();
    mend_store(&rig);

    rig.daemon.restart();
    let workspace = rig.mount();
    fs::metadata(workspace.join("file")).unwrap();
    hang_store(&rig);
    let mut reader = Process::spawn(&mut shell(&workspace, "exec cat file >/dev/null 2>&1"));
    wait_until_it_hangs(&rig);
    assert!(rig.daemon.terminate().success());
    assert!(!reader.wait().success());
    let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
    let state = rig.daemon.state_dir().to_str().unwrap();
    let is_ours = |line: &&str| line.contains("fuse.awc") && line.contains(state);
    assert_eq!(mounts.lines().find(is_ours), None);
}
