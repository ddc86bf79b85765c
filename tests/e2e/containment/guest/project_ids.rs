//! Tests how tenants get project ids on an XFS volume so large that its inode numbers have more
//! bits than the ids do.

use crate::containment::site::Site;
use crate::workspaces::rig::{ALICE, BOB, ROOT, can, read, text};
use awc_tests::{Fs, MIB, Sandbox, Volume, eventually, run, tool};
use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const FIRST_ID: u64 = 1 << 30;
const BOBS_LIMIT: &str = "max_upper_bytes = \"2MiB\"";

/// Makes a sparse volume on which alice's and bob's directories have inode numbers that are equal
/// modulo 2^30. Also returns the project id that the first release derived from both numbers.
fn volume_with_colliding_tenants(sandbox: &Sandbox) -> (Volume, u64) {
    // Each allocation group has 2^30 inode numbers, and XFS puts new directories in the groups in
    // turn.
    let volume = Volume::builder(Fs::Xfs, 2 << 40)
        .mkfs_options(&["-dagcount=4", "-lsize=64m"])
        .mount_options("prjquota")
        .mount(sandbox);
    let homes = volume.path().join("awc/workspaces");
    fs::create_dir_all(&homes).unwrap();
    let mut seen = HashMap::new();
    let collision = (0..200).find_map(|number| {
        let directory = volume.path().join(number.to_string());
        fs::create_dir(&directory).unwrap();
        let id = FIRST_ID + directory.metadata().unwrap().ino() % FIRST_ID;
        Some((seen.insert(id, directory.clone())?, directory, id))
    });
    let (first, second, id) = collision.expect("two inode numbers collide");
    fs::rename(first, homes.join("alice")).unwrap();
    fs::rename(second, homes.join("bob")).unwrap();
    (volume, id)
}

fn layer(site: &Site, tenant: &str, workspace: &str, name: &str) -> std::path::PathBuf {
    let homes = site.daemon.state_dir().join("workspaces");
    homes.join(tenant).join(workspace).join(name)
}

fn project_of(site: &Site, tenant: &str, workspace: &str) -> u64 {
    let listed = run(tool("lsattr")
        .arg("-pd")
        .arg(layer(site, tenant, workspace, "upper")));
    listed.split_whitespace().next().unwrap().parse().unwrap()
}

fn can_write(uid: u32, mib: u64, workspace: &Path) -> bool {
    let script = format!("trap 'rm $1/new' EXIT; head -c {mib}M /dev/zero > $1/new");
    can(uid, &script, workspace)
}

fn xfs_quota(volume: &Volume, command: &str) -> String {
    run(tool("xfs_quota").args(["-x", "-c", command, volume.name()]))
}

#[test]
#[ignore = "needs the QEMU guest"]
fn each_tenant_has_its_own_project_and_keeps_it() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, derived) = volume_with_colliding_tenants(&sandbox);
    // The operator already uses that id for a project, which has a limit but no files yet.
    xfs_quota(&volume, &format!("limit -p bhard=77m {derived}"));
    let mut site = Site::start(&sandbox, &volume, 32 * MIB, "", BOBS_LIMIT);
    let (alices, bobs) = (site.mount(ALICE, "job"), site.mount(BOB, "job"));
    assert!(can(ALICE, "head -c 4M /dev/zero > $1/kept", &alices));
    assert!(can_write(BOB, 1, &bobs) && !can_write(BOB, 3, &bobs));
    let ids = ["alice", "bob"].map(|tenant| project_of(&site, tenant, "job"));
    assert!(ids[0] != ids[1] && !ids.contains(&derived), "{ids:?}");
    let operators = xfs_quota(&volume, &format!("quota -p -v -N -b {derived}"));
    assert!(operators.contains(&(77 << 10).to_string()), "{operators}");

    site.awc(BOB, &["rm", "job", "--discard"]);
    site.rig.daemon.restart();
    site.mount(BOB, "later");
    assert_eq!(project_of(&site, "bob", "later"), ids[1]);
}

#[test]
#[ignore = "needs the QEMU guest"]
fn uppers_that_already_share_a_project_work_and_are_held_to_their_own_limits() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, shared) = volume_with_colliding_tenants(&sandbox);
    let mut site = Site::start(&sandbox, &volume, 32 * MIB, "", BOBS_LIMIT);
    let (alices, bobs) = (site.mount(ALICE, "old"), site.mount(BOB, "old"));

    // Recreate what the first release left under live mounts: no record of project ids, one project
    // for both tenants, and the limit of whichever tenant was set up last.
    assert!(site.rig.daemon.terminate().success());
    run(tool("rm")
        .arg("-rf")
        .arg(site.daemon.state_dir().join("projects")));
    for (tenant, name) in [
        ("alice", "upper"),
        ("alice", "work"),
        ("bob", "upper"),
        ("bob", "work"),
    ] {
        let layer = layer(&site, tenant, "old", name);
        xfs_quota(&volume, &format!("project -s -p {} {shared}", text(&layer)));
    }
    xfs_quota(&volume, &format!("limit -p bhard=2m {shared}"));
    // Write to the upper directly. Creating a name through the mount would wait for the daemon,
    // which is stopped.
    let upper = layer(&site, "alice", "old", "upper");
    std::os::unix::fs::symlink("notes", upper.join("symlink")).unwrap();
    assert!(!can_write(ROOT, 4, &upper));

    site.rig.daemon.restart();
    eventually("bob's limit no longer stops alice", || {
        can_write(ALICE, 4, &alices)
    });
    assert!(can(
        ALICE,
        "head -c 12M /dev/zero > $1/kept; echo ! >> $1/notes",
        &alices
    ));
    fs::rename(alices.join("symlink"), alices.join("renamed")).unwrap();
    assert_eq!(read(alices.join("renamed")), "base!\n");
    assert!(can(BOB, "head -c 1M /dev/zero > $1/kept", &bobs));
    eventually("bob is charged for his own files alone", || {
        let used = site.standing("bob")["upper_bytes"].as_u64();
        used.is_some_and(|used| (MIB..2 * MIB).contains(&used))
    });
    assert!(can(BOB, "head -c 2M /dev/zero >> $1/kept", &bobs));
    assert_eq!(site.wait_until_frozen("bob")["reason"], "upper_bytes");

    site.awc(ROOT, &["rm", "old", "--discard", "--tenant=bob"]);
    site.wait_until_thawed("bob");
    let bobs = site.mount(BOB, "new");
    assert!(can_write(BOB, 1, &bobs) && !can_write(BOB, 3, &bobs));
    // Bob has left the shared project, so alice keeps its id.
    site.mount(ALICE, "new");
    assert_eq!(project_of(&site, "alice", "new"), shared);
}
