//! Tests what happens when the store loses an object of a checkpoint or of a workspace's base.

use super::{checkpoint, objects, reboot_with_no_cache};
use crate::workspaces::rig::{ALICE, Rig, path, read, text};
use awc_tests::{Daemon, DaemonBuilder, Sandbox, eventually};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// Writes a file so large that the checkpoint's first pack holds only content, and no metadata.
const WRITE_BIG: &str = "head -c 10M /dev/urandom >big";

/// Checkpoints `job`, and returns the first new object in the store's directory `kind`.
fn first_added(rig: &Rig<'_>, kind: &str) -> PathBuf {
    let before = objects(rig, kind);
    checkpoint(rig, "job");
    objects(rig, kind)
        .difference(&before)
        .next()
        .unwrap()
        .into()
}

fn short_grace() -> DaemonBuilder {
    Daemon::builder().config("checkpoint.preserve_local_grace_seconds = 1")
}

/// Waits until the daemon has handled the end of the grace period of every upper that is now
/// unmounted. The sign is that it deletes an upper which was unmounted later.
fn wait_out_the_grace(rig: &Rig<'_>) {
    rig.mount(ALICE, "later");
    rig.awc(ALICE, &["unmount", "later"]);
    eventually("the grace is over", || !rig.home("later").exists());
    rig.awc(ALICE, &["rm", "later"]);
}

#[test]
fn a_checkpoint_uploads_again_what_the_store_has_lost() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let cut_short = |pack: &Path| File::options().write(true).open(pack)?.set_len(1000);
    let delete = |pack: &Path| fs::remove_file(pack);
    let mut root = rig.mount(ALICE, "job");
    for lose in [delete, cut_short] {
        rig.sh(ALICE, "job", WRITE_BIG);
        let big = fs::read(root.join("big")).unwrap();
        lose(&first_added(&rig, "packs")).unwrap();
        rig.refused(ALICE, &["rm", "job"], 1, "run `awc checkpoint job`");

        let saved = checkpoint(&rig, "job");
        rig.awc(ALICE, &["verify", &saved]);
        rig.awc(ALICE, &["unmount", "job"]);
        reboot_with_no_cache(&mut rig);
        let resumed = rig.awc(ALICE, &["mount", "--name=job"]);
        assert_eq!(resumed["snapshot"], saved);
        root = path(&resumed);
        assert!(fs::read(root.join("big")).unwrap() == big);
    }
}

#[test]
fn an_upper_outlives_a_resume_and_its_grace_while_its_checkpoint_lacks_an_object() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::start(&sandbox, short_grace(), "");
    rig.mount(ALICE, "job");
    for kind in ["snapshots", "packs"] {
        rig.sh(ALICE, "job", &format!("echo {kind} >work"));
        fs::remove_file(first_added(&rig, kind)).unwrap();
        rig.awc(ALICE, &["unmount", "job"]);
        wait_out_the_grace(&rig);

        let root = path(&rig.awc(ALICE, &["mount", "--name=job"]));
        assert_eq!(
            read(rig.home("job").join("upper/work")),
            format!("{kind}\n")
        );
        assert_eq!(read(root.join("work")), format!("{kind}\n"));
    }
}

#[test]
fn a_checkpoint_is_refused_for_as_long_as_it_needs_a_lost_pack_of_its_base() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", WRITE_BIG);
    let pack = first_added(&rig, "packs");
    rig.awc(ALICE, &["unmount", "job"]);
    let root = path(&rig.awc(ALICE, &["mount", "--name=job"]));
    let big = fs::read(root.join("big")).unwrap();
    fs::remove_file(&pack).unwrap();

    rig.sh(ALICE, "job", "echo new >work");
    let (history, packs) = (rig.log("job"), objects(&rig, "packs"));
    let name = pack.file_name().unwrap().to_str().unwrap();
    let error = rig.refused(ALICE, &["checkpoint", "job"], 1, name);
    assert_eq!(error["code"], "DATA_LOSS");
    assert_eq!((rig.log("job"), objects(&rig, "packs")), (history, packs));

    // Write the same bytes again. The checkpoint must upload them, and not refer to the lost
    // chunks.
    fs::write(root.join("big"), big).unwrap();
    rig.awc(ALICE, &["verify", &checkpoint(&rig, "job")]);
}

#[test]
fn gc_keeps_a_head_and_a_named_snapshot_whose_outcomes_are_lost() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "echo named >work");
    rig.awc(ALICE, &["checkpoint", "job", "--name=named"]);
    rig.sh(ALICE, "job", "echo head >work");
    let head = checkpoint(&rig, "job");
    for outcome in objects(&rig, "uploads") {
        fs::remove_file(outcome).unwrap();
    }
    let two_days_ago = std::time::SystemTime::now() - std::time::Duration::from_hours(48);
    for object in ["packs", "snapshots"]
        .iter()
        .flat_map(|kind| objects(&rig, kind))
    {
        File::open(object)
            .unwrap()
            .set_modified(two_days_ago)
            .unwrap();
    }
    assert_eq!(rig.awc(ALICE, &["gc"])["bytes"], 0);
    for snapshot in ["base", "named", &head] {
        rig.awc(ALICE, &["verify", snapshot]);
    }
}

#[test]
fn an_emptied_pack_of_metadata_fails_a_repeated_request_and_is_replaced_by_a_new_one() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "echo saved >work");
    let before = objects(&rig, "packs");
    let keyed = ["checkpoint", "job", "--idempotency-key=k"];
    rig.awc(ALICE, &keyed);
    for pack in objects(&rig, "packs").difference(&before) {
        fs::write(pack, "").unwrap();
    }
    // A second host has no local record of the idempotency key, so it looks the key up in the
    // store.
    let url = format!(
        "store.url = \"file://{}/store\"",
        rig.daemon.state_dir().display()
    );
    let other = Daemon::builder().config(&url).watch(&[]).start(&sandbox);
    rig.awc(ALICE, &["verify", &checkpoint(&rig, "job")]);
    rig.awc(ALICE, &["unmount", "job"]);
    other.awc(&["--tenant=alice", "mount", "--name=job"]);
    let repeated = other
        .client(&["--tenant=alice"])
        .args(keyed)
        .output()
        .unwrap();
    let error = String::from_utf8_lossy(&repeated.stderr);
    assert!(error.contains("cannot be read"), "{repeated:?}");
}

#[test]
fn a_base_whose_manifest_is_lost_outlives_gc_and_the_grace() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::start(&sandbox, short_grace(), "");
    rig.mount(ALICE, "job");
    rig.awc(ALICE, &["snapshot", "rm", "base"]);
    let manifest = objects(&rig, "snapshots").pop_first().unwrap();
    rig.awc(ALICE, &["import", text(&rig.dir_of(ALICE)), "--name=base"]);
    fs::remove_file(manifest).unwrap();
    let collected = rig.awc(ALICE, &["gc"]);
    assert_eq!(collected["packs"], 0);
    assert_eq!(collected["kept"][0]["workspace"], "job");
    rig.awc(ALICE, &["unmount", "job"]);
    wait_out_the_grace(&rig);
    let root = path(&rig.awc(ALICE, &["mount", "--name=job"]));
    assert_eq!(read(root.join("notes")), "base");
    rig.awc(ALICE, &["verify", &checkpoint(&rig, "job")]);
}
