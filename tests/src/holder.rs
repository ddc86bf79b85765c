//! A daemon's holder is made to outlive the daemon. This keeps it from outliving the test.

use crate::environment::poll;
use crate::{Cgroup, patience};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Its input ends only when the test's process is killed. The pause lets the daemon die first.
const SENTRY: &str = "read -r _; sleep 1; echo 1 >\"$0\"";

pub(crate) struct Holder {
    /// The sandbox's other daemons have their holders there too.
    members: PathBuf,
    state_dir: PathBuf,
    sentry: Child,
}

impl Holder {
    /// `parent` is the daemon's `cgroups.parent`.
    pub(crate) fn guard(parent: &Cgroup, state_dir: &Path) -> Self {
        let mut sentry = Command::new("sh");
        sentry
            .args(["-c", SENTRY])
            .arg(parent.path().join("cgroup.kill"));
        sentry
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self {
            members: parent.path().join("holder/cgroup.procs"),
            state_dir: state_dir.into(),
            // Out of reach of a Ctrl-C.
            sentry: sentry.process_group(0).spawn().unwrap(),
        }
    }

    pub(crate) fn id(&self) -> Option<u32> {
        let ending = format!("\0{}\0", self.state_dir.display());
        let is_ours = |id: &&str| {
            fs::read_to_string(format!("/proc/{id}/cmdline"))
                .is_ok_and(|line| line.ends_with(&ending))
        };
        let members = fs::read_to_string(&self.members).ok()?;
        members.lines().find(is_ours)?.parse().ok()
    }

    /// Returns once it has closed its descriptors.
    pub(crate) fn kill(&self) {
        let Some(id) = self.id() else { return };
        kill(Pid::from_raw(id.cast_signed()), Signal::SIGKILL).ok();
        poll(patience(), || {
            let members = fs::read_to_string(&self.members).unwrap_or_default();
            (!members.lines().any(|member| member == id.to_string())).then_some(())
        });
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.kill();
        self.sentry.kill().ok();
        self.sentry.wait().ok();
    }
}
