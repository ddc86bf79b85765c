//! Tests which directories `awc mount --at` accepts, mount points that are moved, and racing
//! mounts.

use crate::workspaces::rig::{ALICE, BOB, ROOT, Rig, can, error_of, overlays, path, read, text};
use awc_tests::{Sandbox, tool};
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::Stdio;

#[test]
fn only_an_empty_private_directory_of_the_callers_is_mounted_on() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    let refused = |uid, dir: &Path, status, words| {
        let tenant = if uid == BOB { "bob" } else { "alice" };
        let args = [
            "mount",
            "base",
            "--name=x",
            "--tenant",
            tenant,
            "--at",
            text(dir),
        ];
        rig.refused(uid, &args, status, words);
    };
    let (mine, link) = (rig.dir_of(ALICE), sandbox.path().join("link"));
    refused(ALICE, &rig.dir_of(BOB), 1, "not yours");
    refused(ROOT, &rig.dir_of(BOB), 1, "not yours");
    symlink(rig.dir_of(ROOT), &link).unwrap();
    refused(ALICE, &link, 1, "not yours");
    refused(ROOT, &link, 2, "through no symlink");
    refused(ALICE, &mine.join("missing"), 2, "No such file");
    refused(
        ALICE,
        Path::new("/proc/self/fdinfo"),
        65,
        "not on a local disk",
    );
    for mode in [0o1755, 0o757] {
        let shared = rig.dir_of(ALICE);
        fs::set_permissions(&shared, fs::Permissions::from_mode(mode)).unwrap();
        refused(ALICE, &shared, 65, "sticky or writable");
    }
    let full = rig.dir_of(ALICE);
    fs::write(full.join("file"), "").unwrap();
    refused(ALICE, &full, 65, "not empty");

    rig.awc(ALICE, &["mount", "base", "--name=job", "--at", text(&mine)]);
    refused(ALICE, &mine, 65, "is a workspace");
    fs::create_dir(mine.join("bobs")).unwrap();
    chown(mine.join("bobs"), Some(BOB), None).unwrap();
    refused(BOB, &mine.join("bobs"), 65, "inside one");

    let mut apart = tool("unshare");
    apart
        .arg("--mount")
        .arg(sandbox.program("awc").get_program());
    apart.args([
        "--json",
        "mount",
        "base",
        "--name=x",
        "--tenant=alice",
        "--at",
    ]);
    apart
        .arg(rig.dir_of(ALICE))
        .env("AWC_SOCKET", rig.daemon.socket());
    let message = error_of(&apart.output().unwrap())["message"].to_string();
    assert!(message.contains("another mount namespace"), "{message}");
    assert_eq!((rig.list(ROOT).len(), overlays(&sandbox).len()), (1, 1));
}

#[test]
fn a_mount_is_found_where_it_now_is_and_never_by_its_old_path() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let (home, bobs) = (rig.dir_of(ALICE), rig.dir_of(BOB));
    assert!(can(ALICE, "mkdir -p \"$1/old/ws\"", &home));
    assert!(can(BOB, "mkdir \"$1/ws\"", &bobs));
    for (uid, name, dir) in [
        (ALICE, "job", home.join("old")),
        (BOB, "other", bobs.clone()),
    ] {
        rig.awc(
            uid,
            &[
                "mount",
                "base",
                "--name",
                name,
                "--at",
                text(&dir.join("ws")),
            ],
        );
    }
    rig.sh(ALICE, "job", "echo mine >notes");
    fs::rename(home.join("old"), home.join("new")).unwrap();
    symlink(&bobs, home.join("old")).unwrap();
    assert_eq!(path(&rig.list(ALICE)[0]), home.join("new/ws"));

    rig.daemon.restart();
    assert_eq!(
        path(&rig.wait_for_state("job", "mounted")),
        home.join("new/ws")
    );

    rig.daemon.kill_with_holder();
    rig.daemon.restart();
    let job = rig.wait_for_state("job", "mounted");
    assert!(path(&job).starts_with(rig.daemon.state_dir()));
    assert!(job["problem"].as_str().unwrap().contains("--at"));
    assert_eq!(read(path(&job).join("notes")), "mine\n");
    rig.wait_for_state("other", "mounted");
    rig.awc(ALICE, &["unmount", "job"]);
    assert_eq!(read(bobs.join("ws/notes")), "base");
    assert_eq!(overlays(&sandbox).len(), 1);
}

#[test]
fn of_racing_mounts_on_one_name_or_directory_one_wins() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    let dir = rig.dir_of(ALICE);
    let winners = |args: &dyn Fn(usize) -> Vec<String>| {
        let start = |index| {
            let mut awc = rig.command(ALICE, &["mount"]);
            awc.args(args(index))
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            awc.spawn().unwrap()
        };
        let racers: Vec<_> = (0..8).map(start).collect();
        let won = racers
            .into_iter()
            .map(|mut racer| racer.wait().unwrap().success());
        won.filter(|&won| won).count()
    };
    assert_eq!(winners(&|_| vec!["base".into(), "--name=same".into()]), 1);
    let at = format!("--at={}", dir.display());
    assert_eq!(
        winners(&|n| vec!["base".into(), format!("--name=w{n}"), at.clone()]),
        1
    );
    rig.awc(ALICE, &["unmount", "same"]);
    assert_eq!(winners(&|_| vec!["--name=same".into()]), 8);
    assert_eq!((rig.list(ALICE).len(), overlays(&sandbox).len()), (2, 2));
}
