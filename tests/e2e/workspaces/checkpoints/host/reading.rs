//! Tests `awc log`, `awc diff`, the names of checkpoints, and xattrs that a checkpoint introduces.

use crate::workspaces::rig::{ALICE, BOB, Rig, read};
use awc_tests::{Sandbox, run};

#[test]
fn log_and_diff_follow_a_workspace_through_its_checkpoints() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let rig = Rig::new(&sandbox);
    rig.mount(ALICE, "job");
    let diff = |args: &[&str]| {
        let lines = run(rig.command(ALICE, &["diff"]).args(args));
        Vec::from_iter(lines.split_whitespace()).join(" ")
    };
    assert_eq!(diff(&["job"]), "");
    rig.sh(
        ALICE,
        "job",
        r#"echo LINKED > link; chmod 600 notes; rm src/main.c; touch src.x "$(printf 'z\033')""#,
    );
    let changes = r"modified link metadata notes modified src/link removed src/main.c added src.x added z\u{1b}";
    assert_eq!(diff(&["job"]), changes);

    let first = rig.awc(ALICE, &["checkpoint", "job", "--name=first"]);
    assert_eq!(diff(&["job"]), "");
    for args in [&["first"][..], &["base", "first"], &["base", "job"]] {
        assert_eq!(diff(args), changes);
    }
    rig.refused(ALICE, &["diff", "base"], 65, "no parent");
    rig.refused(BOB, &["diff", "job"], 1, "job");

    rig.sh(ALICE, "job", "echo two > notes");
    rig.refused(ALICE, &["checkpoint", "job", "--name=first"], 1, "first");
    let second = rig.awc(ALICE, &["checkpoint", "job"]);
    let line = [&second["snapshot"], &first["snapshot"], &rig.log("base")[0]].map(Clone::clone);
    assert_eq!(rig.log("job"), line);

    rig.sh(ALICE, "job", "echo three > notes");
    let aside = rig.awc(ALICE, &["checkpoint", "job", "--save-as=aside"]);
    assert_eq!(read(rig.fork(&aside).join("notes")), "three\n");
    assert_eq!(rig.log("job"), line);
}

#[test]
fn the_first_xattr_of_a_lineage_shows_in_forks_beside_workspaces_that_have_none() {
    use rustix::fs::{XattrFlags, getxattr, setxattr};
    use rustix::io::Errno;

    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let mark = |file: std::path::PathBuf| getxattr(file, "user.mark", &mut [0; 8]);
    let bare = rig.mount(ALICE, "job");
    assert_eq!(mark(bare.join("notes")), Err(Errno::OPNOTSUPP));
    setxattr(bare.join("notes"), "user.mark", b"set", XattrFlags::empty()).unwrap();
    let fork = rig.fork(&rig.awc(ALICE, &["checkpoint", "job"]));
    rig.daemon.restart();
    assert_eq!(
        [&bare, &fork].map(|root| mark(root.join("notes"))),
        [Ok(3); 2]
    );
    assert_eq!(mark(bare.join("src/main.c")), Err(Errno::OPNOTSUPP));
    assert_eq!(mark(fork.join("src/main.c")), Err(Errno::NODATA));
}
