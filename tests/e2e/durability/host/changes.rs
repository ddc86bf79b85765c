//! Tests `awc export --changes` and `awc import --onto`. `workspaces/checkpoints/host/model.rs`
//! also tests them, with random changes.

use super::objects;
use crate::workspaces::checkpoints::tree::describe;
use crate::workspaces::rig::{ALICE, Rig, path, read, text};
use awc_tests::{Sandbox, eventually, run, tool};
use std::fs;
use std::path::PathBuf;

fn export_changes(rig: &Rig<'_>) -> PathBuf {
    let tar = rig.dir_of(ALICE).join("changes.tar");
    rig.awc(ALICE, &["export", "job", "--changes", "-o", text(&tar)]);
    tar
}

#[test]
fn changes_are_exported_with_no_store_and_applied_to_a_new_import_of_the_base() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let base = rig.dir_of(ALICE).join("base.tar");
    rig.awc(ALICE, &["export", "base", "-o", text(&base)]);
    let root = rig.mount(ALICE, "job");
    let script = "echo more >>link; rm notes; mv src lib; echo new >lib/new; echo real >.wh.link";
    rig.sh(ALICE, "job", script);
    let expected = describe(&root, true);

    rig.daemon.shut_down();
    let store = rig.daemon.state_dir().join("store");
    fs::remove_dir_all(&store).unwrap();
    fs::write(&store, "not a directory").unwrap();
    fs::remove_dir_all(rig.daemon.state_dir().join("cache")).unwrap();
    rig.daemon.restart();
    let tar = export_changes(&rig);
    let listed = run(tool("tar").arg("-tf").arg(&tar));
    let names = [
        "./",
        ".wh.link",
        "lib/",
        "lib/new",
        "link",
        ".wh.notes",
        ".wh.src",
    ];
    assert_eq!(Vec::from_iter(listed.lines()), names);

    fs::remove_file(store).unwrap();
    rig.awc(ALICE, &["import", text(&base), "--name=base"]);
    rig.awc(
        ALICE,
        &["import", text(&tar), "--onto=base", "--name=rescued"],
    );
    rig.awc(ALICE, &["verify", "rescued"]);
    let rescued = path(&rig.awc(ALICE, &["mount", "rescued", "--name=rescued"]));
    assert_eq!(describe(&rescued, true), expected);
    eventually("only the new workspace has a pin", || {
        objects(&rig, "pins").len() == 1
    });
}

#[test]
fn a_tar_that_does_not_fit_is_refused_and_publishes_nothing() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "mv src lib; head -c 9000 /dev/urandom >new");
    let (tar, dir) = (export_changes(&rig), rig.dir_of(ALICE));
    let (whole, cut) = (dir.join("whole.tar"), dir.join("cut.tar"));
    fs::write(&cut, &fs::read(&tar).unwrap()[..6000]).unwrap();
    rig.awc(ALICE, &["export", "job", "-o", text(&whole)]);
    rig.awc(ALICE, &["import", text(&whole), "--name=renamed"]);

    rig.awc(ALICE, &["export", "base", "-o", text(&whole)]);
    rig.awc(ALICE, &["import", text(&whole), "--name=again"]);
    rig.sh(ALICE, "job", "echo more >>link; mv link notes");
    let moved_link = dir.join("moved-link.tar");
    rig.awc(
        ALICE,
        &["export", "job", "--changes", "-o", text(&moved_link)],
    );

    let packs = objects(&rig, "packs");
    for (tar, onto, words) in [
        (&tar, None, "with --onto"),
        (&whole, Some("--onto=base"), "leave out --onto"),
        (&moved_link, Some("--onto=again"), "to their own base"),
        (&cut, Some("--onto=base"), "truncated"),
        (
            &tar,
            Some("--onto=renamed"),
            "a directory that this snapshot does not have",
        ),
    ] {
        let args = Vec::from_iter(["import", text(tar), "--name=new"].into_iter().chain(onto));
        rig.refused(ALICE, &args, 65, words);
    }
    let onto_nothing = ["import", text(&tar), "--name=new", "--onto=absent"];
    rig.refused(ALICE, &onto_nothing, 1, "no snapshot");
    assert_eq!(objects(&rig, "packs"), packs);
}

#[test]
fn a_damaged_mounted_file_blocks_neither_an_export_nor_a_resume() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    rig.sh(ALICE, "job", "echo unsaved >work");
    rig.daemon.shut_down();
    fs::write(rig.home("job").join("mounted"), "{\"read_on").unwrap();
    rig.daemon.restart();

    let tar = rig.dir_of(ALICE).join("job.tar");
    rig.awc(ALICE, &["export", "job", "-o", text(&tar)]);
    let work = run(tool("tar").args(["-xOf", text(&tar), "work"]));
    assert_eq!(work.trim(), "unsaved");
    let root = path(&rig.awc(ALICE, &["mount", "--name=job"]));
    assert_eq!(read(root.join("work")), "unsaved\n");
}
