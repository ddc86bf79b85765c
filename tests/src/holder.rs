//! Kills a daemon's holder when the test ends, as the holder is designed to outlive the daemon.

use crate::environment::poll;
use crate::{Cgroup, test_timeout};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Kills the cgroup if the test's process dies, which ends the script's input. The pause lets the
/// daemon die first.
const WATCHDOG_SCRIPT: &str = "read -r _; sleep 1; echo 1 >\"$0\"";

pub(crate) struct Holder {
    /// The `cgroup.procs` that lists this holder, and those of the sandbox's other daemons.
    procs_file: PathBuf,
    state_dir: PathBuf,
    watchdog: Child,
}

impl Holder {
    /// `parent` is the daemon's `cgroups.parent`.
    pub(crate) fn guard(parent: &Cgroup, state_dir: &Path) -> Self {
        let mut watchdog = Command::new("sh");
        watchdog
            .args(["-c", WATCHDOG_SCRIPT])
            .arg(parent.path().join("cgroup.kill"));
        watchdog
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self {
            procs_file: parent.path().join("holder/cgroup.procs"),
            state_dir: state_dir.into(),
            // A process group of its own keeps Ctrl-C from the watchdog.
            watchdog: watchdog.process_group(0).spawn().unwrap(),
        }
    }

    pub(crate) fn id(&self) -> Option<u32> {
        let ending = format!("\0{}\0", self.state_dir.display());
        let is_ours = |id: &&str| {
            fs::read_to_string(format!("/proc/{id}/cmdline"))
                .is_ok_and(|line| line.ends_with(&ending))
        };
        let members = fs::read_to_string(&self.procs_file).ok()?;
        members.lines().find(is_ours)?.parse().ok()
    }

    /// Kills the holder, and returns once the holder has closed its descriptors.
    pub(crate) fn kill(&self) {
        let Some(id) = self.id() else { return };
        kill(Pid::from_raw(id.cast_signed()), Signal::SIGKILL).ok();
        poll(test_timeout(), || {
            let members = fs::read_to_string(&self.procs_file).unwrap_or_default();
            (!members.lines().any(|member| member == id.to_string())).then_some(())
        });
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.kill();
        self.watchdog.kill().ok();
        self.watchdog.wait().ok();
    }
}
