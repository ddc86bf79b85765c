//! A fixture: a daemon with the tenants alice and bob, whose commands each run in their tenant's
//! cgroup.

use awc_tests::{Cgroup, Daemon, DaemonBuilder, Process, Sandbox, eventually_some, run, tool};
use serde_json::Value;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

pub(crate) const ALICE: u32 = 61_001;
pub(crate) const BOB: u32 = 61_002;
pub(crate) const ROOT: u32 = 0;

pub(crate) struct Rig<'a> {
    pub daemon: Daemon,
    pub sandbox: &'a Sandbox,
}

impl<'a> Rig<'a> {
    pub(crate) fn new(sandbox: &'a Sandbox) -> Self {
        Self::start(sandbox, Daemon::builder(), "")
    }

    /// Starts the daemon, and imports a snapshot named `base` for each tenant. `bobs` is appended
    /// to bob's `[[tenants]]` entry in the config.
    pub(crate) fn start(sandbox: &'a Sandbox, builder: DaemonBuilder, bobs: &str) -> Self {
        let daemon = builder
            .watch(&[])
            .ignore_stall()
            .tenant("alice", &sandbox.cgroup("alice"))
            .config(&format!("uids = [{ALICE}]"))
            .tenant("bob", &sandbox.cgroup("bob"))
            .config(&format!("uids = [{BOB}]\n{bobs}"))
            .start(sandbox);
        let tree = sandbox.new_dir("tree");
        fs::create_dir(tree.join("src")).unwrap();
        fs::write(tree.join("src/main.c"), "main").unwrap();
        fs::write(tree.join("notes"), "base").unwrap();
        fs::write(tree.join("link"), "linked").unwrap();
        fs::hard_link(tree.join("link"), tree.join("src/link")).unwrap();
        fs::set_permissions(&tree, fs::Permissions::from_mode(0o775)).unwrap();
        for tenant in ["alice", "bob"] {
            daemon.awc(&["import", text(&tree), "--name=base", "--tenant", tenant]);
        }
        Self { daemon, sandbox }
    }

    /// Returns the cgroup in which the user's commands start. Root's cgroup belongs to neither
    /// tenant.
    pub(crate) fn cgroup(&self, uid: u32) -> Cgroup {
        self.sandbox.cgroup(match uid {
            ALICE => "alice",
            BOB => "bob",
            _ => "operator",
        })
    }

    pub(crate) fn command(&self, uid: u32, args: &[&str]) -> Command {
        let mut awc = self.daemon.client(args);
        self.cgroup(uid).enter_before_exec(awc.uid(uid).gid(uid));
        awc.current_dir("/");
        awc
    }

    #[track_caller]
    pub(crate) fn awc(&self, uid: u32, args: &[&str]) -> Value {
        serde_json::from_str(&run(self.command(uid, &["--json"]).args(args))).unwrap()
    }

    /// Runs a command that must exit with `status` and a message containing `words`. Returns its
    /// error.
    #[track_caller]
    pub(crate) fn refused(&self, uid: u32, args: &[&str], status: i32, words: &str) -> Value {
        let output = self.command(uid, &["--json"]).args(args).output().unwrap();
        let error = error_of(&output);
        assert_eq!(output.status.code(), Some(status), "{error}");
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(words), "no {words:?} in {message:?}");
        error
    }

    /// Mounts a new workspace on the snapshot `base`, and returns its path.
    #[track_caller]
    pub(crate) fn mount(&self, uid: u32, name: &str) -> PathBuf {
        path(&self.awc(uid, &["mount", "base", "--name", name]))
    }

    #[track_caller]
    pub(crate) fn sh(&self, uid: u32, workspace: &str, script: &str) -> String {
        run(&mut self.command(uid, &["run", workspace, "--", "sh", "-ec", script]))
    }

    /// Starts a script in a workspace, and returns the process and the first line that it prints.
    pub(crate) fn start_sh(&self, uid: u32, workspace: &str, script: &str) -> (Process, String) {
        let mut command = self.command(uid, &["run", workspace, "--", "sh", "-c", script]);
        let mut process = Process::spawn(command.stdout(Stdio::piped()));
        let line = process.first_line();
        (process, line)
    }

    pub(crate) fn list(&self, uid: u32) -> Vec<Value> {
        serde_json::from_value(self.awc(uid, &["ls", "--workspaces"])["workspaces"].take()).unwrap()
    }

    #[track_caller]
    pub(crate) fn wait_for(&self, name: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually_some(&format!("{name} is listed as expected"), || {
            (self.list(ROOT).into_iter()).find(|row| row["name"] == name && is_wanted(row))
        })
    }

    #[track_caller]
    pub(crate) fn wait_for_state(&self, name: &str, state: &str) -> Value {
        self.wait_for(name, |row| row["state"] == state)
    }

    /// Returns the directory that holds the upper and the record of alice's workspace `name`.
    pub(crate) fn home(&self, name: &str) -> PathBuf {
        self.daemon.state_dir().join("workspaces/alice").join(name)
    }

    pub(crate) fn dir_of(&self, uid: u32) -> PathBuf {
        let dir = self.sandbox.new_dir("a,b: c\\d");
        chown(&dir, Some(uid), Some(uid)).unwrap();
        dir
    }
}

/// Whether `script` succeeds when `uid` runs it outside `awc run`, with `argument` as `$1`.
pub(crate) fn can(uid: u32, script: &str, argument: &Path) -> bool {
    let mut sh = tool("sh");
    sh.args(["-ec", script, "sh"]).arg(argument);
    sh.uid(uid).gid(uid).output().unwrap().status.success()
}

/// Returns the lines of the mount table for this sandbox's workspaces.
pub(crate) fn overlays(sandbox: &Sandbox) -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    let is_ours =
        |line: &&str| line.contains("- overlay awc:") && line.contains(text(sandbox.path()));
    table.lines().filter(is_ours).map(Into::into).collect()
}

#[track_caller]
pub(crate) fn error_of(output: &Output) -> Value {
    // The error is the last line of stderr, after any warnings.
    let printed = String::from_utf8_lossy(&output.stderr);
    let document: Result<Value, _> = serde_json::from_str(printed.lines().last().unwrap_or(""));
    document.unwrap_or_else(|_| panic!("no error in {output:?}"))["error"].take()
}

#[track_caller]
pub(crate) fn path(workspace: &Value) -> PathBuf {
    workspace["path"].as_str().unwrap().into()
}

pub(crate) fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[track_caller]
pub(crate) fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}
