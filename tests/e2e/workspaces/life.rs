//! Tests one workspace from `awc mount` to `awc rm`, including the behaviour that differs by
//! kernel.

use super::rig::{ALICE, Rig, overlays, path, read};
use awc_tests::{Sandbox, eventually, in_guest};
use std::fs;
use std::os::unix::fs::MetadataExt;

#[test]
fn a_workspace_keeps_its_changes_until_they_are_discarded() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let job = path(
        &rig.daemon
            .awc(&["mount", "base", "--name=job", "--tenant=alice"]),
    );
    let at = rig.dir_of(ALICE);
    let fork = path(&rig.awc(
        ALICE,
        &[
            "mount",
            "base",
            "--name=fork",
            &format!("--at={}", at.display()),
        ],
    ));
    assert_eq!(fork, at);
    let root = fs::metadata(&job).unwrap();
    assert_eq!((root.uid(), root.mode() & 0o7777), (ALICE, 0o775));
    assert!(overlays(&sandbox)[0].contains("rw,nosuid,nodev"));

    // The QEMU guest has only cgroup v2. There, `awc run` must work from a cgroup that has both
    // processes and a memory limit.
    if in_guest() {
        rig.cgroup(ALICE).write("memory.max", "256M");
    }
    let script = "echo more >>link; echo mine >notes; grep ^0:: /proc/self/cgroup";
    let cgroup = rig.sh(ALICE, "job", script);
    let (parent, leaf) = cgroup.trim().rsplit_once('/').unwrap();
    assert_eq!(parent, format!("0::/{}", rig.cgroup(ALICE).name()));
    eventually("the cgroup is removed", || {
        !rig.cgroup(ALICE).path().join(leaf).exists()
    });
    fs::rename(job.join("src"), job.join("moved")).unwrap();
    assert_eq!(read(fork.join("notes")), "base");

    let open = fs::File::open(job.join("notes")).unwrap();
    rig.refused(ALICE, &["unmount", "job"], 1, "fuser -vm");
    drop(open);
    assert_eq!(rig.awc(ALICE, &["unmount", "job"])["changed"], true);
    assert!(!job.exists());
    rig.refused(ALICE, &["rm", "job"], 1, "--discard");

    rig.daemon.restart();
    assert_eq!(path(&rig.wait_for_state("fork", "mounted")), at);
    assert_eq!(read(fork.join("src/main.c")), "main");
    assert_eq!(path(&rig.awc(ALICE, &["mount", "--name=job"])), job);
    assert_eq!(read(job.join("notes")), "mine\n");
    assert_eq!(read(job.join("moved/link")), "linkedmore\n");

    // A lazily unmounted workspace is in no mount table, but can still write to its upper.
    let open = fs::File::open(&job).unwrap();
    nix::mount::umount2(&job, nix::mount::MntFlags::MNT_DETACH).unwrap();
    rig.refused(ALICE, &["rm", "job", "--discard"], 1, "still in use");
    rig.refused(ALICE, &["mount", "--name=job"], 1, "still in use");
    drop(open);

    assert_eq!(rig.awc(ALICE, &["rm", "fork"])["discarded"], false);
    assert_eq!(
        rig.awc(ALICE, &["rm", "job", "--discard"])["discarded"],
        true
    );
    assert!(!rig.home("job").exists() && overlays(&sandbox).is_empty());
}
