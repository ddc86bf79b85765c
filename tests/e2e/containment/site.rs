//! The fixture of the containment tests: a `Site` is a `Rig` whose state directory is on a test volume.

use crate::support::items;
use crate::workspaces::rig::{ROOT, Rig, read};
use awc_tests::{Daemon, Fs, Sandbox, Volume, eventually};
use nix::sys::signal::Signal;
use serde_json::Value;
use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

pub(super) use awc_tests::Job;

/// Makes a volume. An ext4 volume gets no journal, so that a deletion frees space at once.
pub(super) fn disk(sandbox: &Sandbox, fs: Fs, bytes: u64) -> Volume {
    let options: &[_] = if fs == Fs::Ext4 {
        &["-O^has_journal"]
    } else {
        &[]
    };
    Volume::builder(fs, bytes)
        .mkfs_options(options)
        .mount(sandbox)
}

pub(super) struct Site<'a> {
    pub rig: Rig<'a>,
    pub volume: &'a Volume,
}

impl<'a> Deref for Site<'a> {
    type Target = Rig<'a>;

    fn deref(&self) -> &Rig<'a> {
        &self.rig
    }
}

impl<'a> Site<'a> {
    /// Starts the daemon. `toml` goes before any table in its config, and `bobs` is appended to
    /// bob's `[[tenants]]` entry, which is the last table.
    pub(super) fn start(
        sandbox: &'a Sandbox,
        volume: &'a Volume,
        reserve: u64,
        toml: &str,
        bobs: &str,
    ) -> Self {
        let quick = "pressure.relax_after = \"100ms\"\npressure.poll_interval = \"200ms\"";
        let builder = Daemon::builder()
            .state_dir(volume.path().join("awc"))
            .config(&format!(
                "cache.min_free_bytes = {reserve}\n{quick}\n{toml}"
            ));
        Self {
            rig: Rig::start(sandbox, builder, bobs),
            volume,
        }
    }

    /// Starts `command` in `workspace` with `awc run`.
    pub(super) fn job(&self, uid: u32, workspace: &str, command: &[&str]) -> Job {
        Job::start(
            self.sandbox,
            self.command(uid, &["run", workspace, "--"]).args(command),
        )
    }

    /// Returns the tenant's entry in `awc tenant show`, or null if it has none.
    pub(super) fn standing(&self, tenant: &str) -> Value {
        self.daemon.standing(tenant)
    }

    #[track_caller]
    pub(super) fn wait_until_frozen(&self, tenant: &str) -> Value {
        self.daemon.wait_until_frozen(tenant)
    }

    #[track_caller]
    pub(super) fn wait_until_thawed(&self, tenant: &str) {
        eventually(&format!("{tenant} is thawed"), || {
            self.standing(tenant)["frozen"] != true
        });
    }

    /// The cgroup of the one command that is running in a workspace.
    pub(super) fn cgroup_in(&self, workspace: &str) -> PathBuf {
        let row = self.wait_for(workspace, |row| items(&row["cgroups"]).len() == 1);
        row["cgroups"][0].as_str().unwrap().into()
    }

    /// Returns the last row of `awc limits` for `key`, which is a tenant's own limit if there is
    /// one.
    pub(super) fn limit(&self, key: &str) -> Value {
        let limits = self.awc(ROOT, &["limits"]);
        items(&limits["limits"])
            .iter()
            .rfind(|row| row["key"] == key)
            .unwrap()
            .clone()
    }

    pub(super) fn actions(&self, action: &str) -> f64 {
        self.daemon.containment_actions(action)
    }

    pub(super) fn edit_config(&self, from: &str, to: &str) {
        let config = read(self.daemon.config_file());
        assert!(config.contains(from), "no {from:?} in {config}");
        fs::write(self.daemon.config_file(), config.replace(from, to)).unwrap();
    }

    /// Replaces `from` with `to` in the config, sends SIGHUP, and waits for a reload with
    /// `outcome`.
    #[track_caller]
    pub(super) fn reload(&mut self, from: &str, to: &str, outcome: &str) {
        let reloads = |daemon: &Daemon| {
            daemon
                .scrape()
                .sum("awc_config_reloads_total", &[("outcome", outcome)])
        };
        let before = reloads(&self.daemon);
        self.edit_config(from, to);
        self.rig.daemon.signal(Signal::SIGHUP);
        eventually(outcome, || reloads(&self.daemon) > before);
    }
}

/// Whether the cgroup has been told to freeze. Its processes may not all have stopped yet.
pub(super) fn is_frozen(cgroup: &Path) -> bool {
    read(cgroup.join("cgroup.freeze")) == "1\n"
}
