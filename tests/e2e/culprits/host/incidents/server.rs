//! The fixture of the incidents: a daemon that watches one volume, on which services run scripts.

use crate::support::items;
use awc_tests::{
    Cgroup, Daemon, DaemonBuilder, Fs, Job, MIB, Sandbox, Volume, eventually, eventually_some, tool,
};
use serde_json::Value;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

/// Levels 1 to 5 begin at 384, 256, 128, 85 and 43 MiB free.
pub(super) const RESERVE: u64 = 128 * MIB;
/// A little more free space than level 1 begins at.
pub(super) const NORMAL_FREE: u64 = 420 * MIB;

/// Makes a volume of 1 GiB with `free` bytes left. No daemon has seen who took the rest.
pub(super) fn volume_with(sandbox: &Sandbox, fs: Fs, free: u64) -> Volume {
    let volume = Volume::new(sandbox, fs, 1024 * MIB);
    volume.fill_to(free);
    volume
}

/// A command that runs `script` in the volume's top directory.
pub(super) fn sh(volume: &Volume, script: &str) -> Command {
    let mut sh = tool("sh");
    sh.args(["-ec", script]).current_dir(volume.path());
    sh
}

/// A script that logs `kib` KiB to `file` up to fifty times a second, and prints `logged` each time.
/// Like most loggers, it goes on when the disk is full.
pub(super) fn logger(file: &str, kib: u64) -> String {
    format!(
        "exec 3>> {file}
        while :; do yes 'all is well' | head -c {kib}K >&3 && echo logged; sleep 0.02; done"
    )
}

/// Waits until a job that runs [`logger`] has logged three more times.
#[track_caller]
pub(super) fn wait_for_more_logs(logger: &Job) {
    let before = logger.count("logged");
    eventually("the logger goes on", || logger.count("logged") > before + 2);
}

/// Whether the cgroup's processes have all stopped, by its own freeze or by one above it.
pub(super) fn has_stopped(cgroup: &Cgroup) -> bool {
    cgroup.read("cgroup.events").contains("frozen 1")
}

/// Calls `check` again and again for longer than two of the daemon's one-second samples.
pub(super) fn keep_checking(mut check: impl FnMut()) {
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(2200) {
        thread::sleep(Duration::from_millis(200));
        check();
    }
}

pub(super) struct Server<'a> {
    pub daemon: Daemon,
    pub sandbox: &'a Sandbox,
    pub volume: &'a Volume,
}

impl<'a> Server<'a> {
    /// Starts a daemon that may freeze nobody.
    pub(super) fn start(sandbox: &'a Sandbox, volume: &'a Volume) -> Self {
        Self::with(sandbox, volume, RESERVE, |builder| builder)
    }

    /// Starts a daemon with the tables that `configure` adds to its config.
    pub(super) fn with(
        sandbox: &'a Sandbox,
        volume: &'a Volume,
        reserve: u64,
        configure: impl FnOnce(DaemonBuilder) -> DaemonBuilder,
    ) -> Self {
        let builder = Daemon::builder().watch(&[volume]).ignore_stall();
        let daemon = configure(builder.reserve(volume, reserve)).start(sandbox);
        eventually("the volume is watched", || {
            !daemon.volume(volume.name()).is_null()
        });
        Self {
            daemon,
            sandbox,
            volume,
        }
    }

    /// Runs `script` to its end in the sandbox's cgroup of this name.
    #[track_caller]
    pub(super) fn run(&self, cgroup: &str, script: &str) -> String {
        self.sandbox
            .cgroup(cgroup)
            .run(&mut sh(self.volume, script))
    }

    /// Starts `script` in the sandbox's cgroup of this name.
    pub(super) fn spawn(&self, cgroup: &str, script: &str) -> Job {
        let (cgroup, mut sh) = (self.sandbox.cgroup(cgroup), sh(self.volume, script));
        Job::start(self.sandbox, cgroup.enter_before_exec(&mut sh))
    }

    /// The volume's entry in `awc status`.
    pub(super) fn status(&self) -> Value {
        self.daemon.volume(self.volume.name())
    }

    /// The volume's entry in `awc space`.
    pub(super) fn space(&self) -> Value {
        self.daemon.awc(&["space", self.volume.name()])["volumes"][0].take()
    }

    /// The volume's latest incident in `awc explain`, once there is one.
    #[track_caller]
    pub(super) fn incident(&self) -> Value {
        eventually_some("an incident is recorded", || {
            let explanation = self.daemon.awc(&["explain"]);
            let mut incidents = items(&explanation["incidents"]).iter();
            let found = incidents.rfind(|incident| incident["volume"] == self.volume.name());
            found.cloned()
        })
    }

    /// Waits until `awc tenants` shows at least `least` in the tenant's `field`, and returns it.
    #[track_caller]
    pub(super) fn wait_for_growth(&self, tenant: &str, field: &str, least: u64) -> u64 {
        eventually_some(&format!("{field} of {tenant} reaches {least}"), || {
            let grown = self.daemon.tenant(tenant)[field].as_u64();
            grown.filter(|&grown| grown >= least)
        })
    }

    /// Waits until both `awc status` and `awc explain` blame `tenant` for most of the shortage.
    #[track_caller]
    pub(super) fn wait_for_blame(&self, tenant: &str, resource: &str) {
        let is_right = |entry: &Value| {
            let culprit = &entry["culprit"];
            let share = culprit["share"].as_f64().unwrap_or_default();
            culprit["tenant"] == tenant
                && culprit["resource"] == resource
                && (0.75..=1.0).contains(&share)
        };
        let status = eventually_some(&format!("status blames {tenant} for {resource}"), || {
            Some(self.status()).filter(is_right)
        });
        assert!(
            status["blame"].as_str().unwrap().contains(tenant),
            "{status:#}"
        );
        eventually(&format!("explain blames {tenant} for {resource}"), || {
            is_right(&self.incident())
        });
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        for command in ["status", "explain"] {
            if let Ok(output) = self.daemon.client(&[command]).output() {
                let printed = String::from_utf8_lossy(&output.stdout);
                eprintln!("---- awc {command} ----\n{printed}");
            }
        }
    }
}
