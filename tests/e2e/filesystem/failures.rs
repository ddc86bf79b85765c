//! Tests workspaces whose store is damaged or hangs, including when the daemon is stopped
//! meanwhile.

use super::{Rig, shell};
use awc_tests::{Process, eventually, run};
use nix::errno::Errno;
use nix::sys::signal::Signal;
use std::fs;
use std::path::PathBuf;

/// Makes a file so large that some blocks hold nothing but its content.
const TREE: &str = "head -c 3M /dev/urandom >file";

fn packs(rig: &Rig) -> PathBuf {
    rig.daemon.state_dir().join("store/tenants/alice/packs")
}

/// Replaces each pack with a FIFO, so that opening a pack blocks.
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
fn what_waits_for_the_lower_is_answered_by_the_next_daemon() {
    let Some(mut rig) = Rig::new() else { return };
    let source = rig.dir("source", &format!("{TREE}; echo old >a; ln a b"));
    rig.import(&source);
    let workspace = rig.mount();
    // After this, the new content is only in overlayfs's index, which an interrupted mount would
    // clear.
    run(&mut shell(&workspace, "echo new >a; rm a"));
    rig.daemon.shut_down();

    // Mounting the overlay looks up the snapshot's root. With no cache and a hung store, the daemon
    // therefore blocks in `mount` on its own FUSE server.
    fs::remove_dir_all(rig.daemon.state_dir().join("cache")).unwrap();
    hang_store(&rig);
    rig.daemon.restart();
    wait_until_it_hangs(&rig);
    rig.daemon.signal(Signal::SIGKILL);
    rig.daemon.wait();
    mend_store(&rig);
    rig.daemon.restart();
    eventually("the workspace is back", || {
        rig.daemon.awc(&["ls", "--workspaces"])["workspaces"][0]["state"] == "mounted"
    });
    assert_eq!(fs::read(workspace.join("b")).unwrap(), b"new\n");

    hang_store(&rig);
    let compare = format!("exec cmp file {}/file", source.display());
    let mut reader = Process::spawn(&mut shell(&workspace, &compare));
    wait_until_it_hangs(&rig);
    assert!(rig.daemon.terminate().success());
    mend_store(&rig);
    assert_eq!(reader.exited(), None);
    rig.daemon.restart();
    assert!(reader.wait().success());
}

#[test]
fn mounting_does_not_wait_for_the_original_of_a_hard_link_that_only_the_index_holds() {
    let Some(mut rig) = Rig::new() else { return };
    // With this many files, the hard link's metadata is in a different page from the root's.
    let script = "seq 3000 | xargs touch; echo old >y; ln y z";
    rig.import(&rig.dir("source", script));
    run(&mut shell(&rig.mount(), "echo new >y; rm y"));
    let alices = |rig: &Rig, args: &[&str]| rig.daemon.awc(&[&["--tenant=alice"], args].concat());
    alices(&rig, &["unmount", "w"]);
    rig.daemon.shut_down();
    fs::remove_dir_all(rig.daemon.state_dir().join("cache")).unwrap();
    rig.daemon.restart();
    alices(&rig, &["mount", "base", "--name=caches-the-root"]);
    let away = packs(&rig).with_file_name("away");
    assert!(rig.daemon.terminate().success());
    fs::rename(packs(&rig), &away).unwrap();
    rig.daemon.restart();

    let mounted = alices(&rig, &["mount", "--name=w"]);
    fs::rename(away, packs(&rig)).unwrap();
    let workspace = PathBuf::from(mounted["path"].as_str().unwrap());
    assert_eq!(
        run(&mut shell(&workspace, "cat z; stat -c %h z")),
        "new\n1\n"
    );
}
