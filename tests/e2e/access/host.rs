//! Tests that a user name which is given to another uid does not bring the tenant's data with it.

use super::{ALICE, BOB};
use crate::support::mentions;
use crate::workspaces::rig::{error_of, read, text};
use awc_tests::{Daemon, DaemonBuilder, Fs, MIB, NOBODY, Sandbox, Volume, eventually};
use nix::mount::{MsFlags, mount};
use nix::unistd::{Gid, Group};
use serde_json::Value;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

/// A copy of `/etc/passwd` that is mounted over the real one in the sandbox's mount namespace.
struct Passwd {
    copy: PathBuf,
    original: String,
}

impl Passwd {
    fn new(sandbox: &Sandbox) -> Self {
        let (copy, original) = (sandbox.path().join("passwd"), read("/etc/passwd"));
        fs::write(&copy, &original).unwrap();
        let none = None::<&str>;
        mount(Some(&copy), "/etc/passwd", none, MsFlags::MS_BIND, none).unwrap();
        Self { copy, original }
    }

    fn give_the_name_sam_to(&self, uid: u32) {
        let entry = format!("sam:x:{uid}:{NOBODY}::/:/bin/sh\n");
        fs::write(&self.copy, entry + &self.original).unwrap();
    }
}

fn open_to_members() -> DaemonBuilder {
    let group = Group::from_gid(Gid::from_raw(NOBODY)).unwrap().unwrap();
    let config = format!("socket_group = {:?}", group.name);
    Daemon::builder().watch(&[]).config(&config)
}

/// Runs `awc` as `uid`, a member of the socket's group, and returns its JSON output or its error.
fn ask(daemon: &Daemon, uid: u32, command: &str) -> Result<Value, Value> {
    let mut awc = daemon.client(&["--json", command]);
    let output = awc.uid(uid).gid(NOBODY).output().unwrap();
    match output.status.success() {
        true => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        false => Err(error_of(&output)),
    }
}

#[track_caller]
fn assert_refused(daemon: &Daemon, uid: u32, owner: u32) {
    let error = ask(daemon, uid, "status").unwrap_err();
    assert_eq!(error["code"], "PERMISSION_DENIED");
    let owner = format!("belongs to uid {owner}");
    for words in [&owner, "awc tenant offboard sam", "[[tenants]]"] {
        assert!(error["message"].to_string().contains(words), "{error}");
    }
}

#[test]
fn a_reused_name_is_refused_until_the_operator_decides() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let passwd = Passwd::new(&sandbox);
    let mut daemon = open_to_members().start(&sandbox);
    let source = sandbox.new_dir("source");
    daemon.awc(&["import", text(&source), "--name=diary", "--tenant=sam"]);
    let sees_diary = |daemon: &Daemon, uid| mentions(&ask(daemon, uid, "ls").unwrap(), "diary");
    passwd.give_the_name_sam_to(ALICE);
    assert!(sees_diary(&daemon, ALICE));

    passwd.give_the_name_sam_to(BOB);
    assert_refused(&daemon, BOB, ALICE);
    let config = read(daemon.config_file());
    let entry = format!("[[tenants]]\nname = \"sam\"\nuids = [{BOB}]");
    fs::write(daemon.config_file(), format!("{config}\n{entry}")).unwrap();
    daemon.restart();
    assert!(sees_diary(&daemon, BOB));

    fs::write(daemon.config_file(), config).unwrap();
    daemon.restart();
    for partly in ["--dry-run", "--history-only"] {
        daemon.awc(&["tenant", "offboard", "sam", partly]);
        assert_refused(&daemon, BOB, ALICE);
    }
    daemon.awc(&["tenant", "offboard", "sam"]);
    assert!(!sees_diary(&daemon, BOB));
    passwd.give_the_name_sam_to(ALICE);
    daemon.restart();
    assert_refused(&daemon, ALICE, BOB);
}

#[test]
fn on_a_full_volume_a_new_user_is_served_and_recorded_later() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let passwd = Passwd::new(&sandbox);
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let mut daemon = open_to_members()
        .state_dir(volume.path().join("state"))
        .start(&sandbox);
    let record = daemon.state_dir().join("users/sam");
    crate::admission::wait_for_database(&daemon, "ready");
    // Opening the history takes and frees space, so it must be over before the volume is filled.
    daemon.awc(&["note", "started"]);
    eventually("the volume is full", || volume.fill_to(0) == 0);
    passwd.give_the_name_sam_to(ALICE);
    ask(&daemon, ALICE, "status").unwrap();
    assert!(!record.is_symlink());
    passwd.give_the_name_sam_to(BOB);
    assert_refused(&daemon, BOB, ALICE);

    File::create(volume.path().join("filler")).unwrap();
    volume.sync();
    eventually("the record is written", || record.is_symlink());
    volume.fill_to(0);
    daemon.restart();
    assert_refused(&daemon, BOB, ALICE);
    passwd.give_the_name_sam_to(ALICE);
    ask(&daemon, ALICE, "status").unwrap();
}
