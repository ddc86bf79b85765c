//! Tenants with a limit on their uppers, for measuring how far their writers get past it.

use crate::{Daemon, Fs, Job, MIB, Sandbox, Volume, eventually};
use serde_json::Value;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const VOLUME_BYTES: u64 = 4096 * MIB;

/// A daemon on a volume without project quotas, and tenants that each have one workspace there.
pub struct LimitedTenants<'a> {
    sandbox: &'a Sandbox,
    limit: u64,
    /// Each tenant's name, and the file that it writes.
    files: Vec<(String, PathBuf)>,
    daemon: Daemon,
    volume: Volume,
}

impl<'a> LimitedTenants<'a> {
    /// The file that a writer must write, in its working directory.
    pub const FILE: &'static str = "out";

    /// Starts the daemon, with `limit` as the `max_upper_bytes` of each of `count` tenants.
    pub fn start(sandbox: &'a Sandbox, fs: Fs, count: usize, limit: u64) -> Self {
        let volume = Volume::new(sandbox, fs, VOLUME_BYTES);
        let daemon = Daemon::builder()
            .state_dir(volume.path().join("awc"))
            .watch(&[])
            .ignore_stall()
            .config(&format!("quota.max_upper_bytes = {limit}"))
            .start(sandbox);
        let empty = sandbox.new_dir("empty");
        let mount = |number| {
            let tenant = format!("writer{number}");
            let awc = |args: &[&str]| daemon.awc(&[&["--tenant", &tenant], args].concat());
            awc(&["import", empty.to_str().unwrap(), "--name=empty"]);
            let mounted = awc(&["mount", "empty", "--name=job"]);
            let file = Path::new(mounted["path"].as_str().unwrap()).join(Self::FILE);
            (tenant, file)
        };
        Self {
            sandbox,
            limit,
            files: (0..count).map(mount).collect(),
            daemon,
            volume,
        }
    }

    /// Each tenant's limit in bytes.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// Starts `writer` under `awc run` for all tenants at the same instant, and waits until each is
    /// frozen for its limit. Then kills the writers, and returns the bytes that each has written.
    #[track_caller]
    pub fn write_until_frozen(&self, writer: &Command) -> Vec<u64> {
        let (start_signal, starter) = std::io::pipe().unwrap();
        let start = |(tenant, _): &(String, PathBuf)| {
            let mut awc = self
                .daemon
                .client(&["--tenant", tenant, "run", "job", "--"]);
            awc.args(["sh", "-c", "echo ready; read -r _; exec \"$@\"", "sh"])
                .arg(writer.get_program())
                .args(writer.get_args())
                .stdin(start_signal.try_clone().unwrap());
            Job::start(self.sandbox, &mut awc)
        };
        let mut jobs = Vec::from_iter(self.files.iter().map(start));
        jobs.iter().for_each(|job| job.wait_for("ready"));
        drop(starter);

        eventually(
            "every writer has stopped, and is frozen for its limit",
            || {
                for job in &mut jobs {
                    assert_eq!(job.process.exited(), None, "a writer was never frozen");
                }
                let is_frozen =
                    |row: &Value| row["frozen"] == true && row["reason"] == "upper_bytes";
                self.count(is_frozen) == jobs.len() && self.have_commands_stopped()
            },
        );
        self.files
            .iter()
            .map(|(_, file)| data_bytes(file))
            .collect()
    }

    /// Deletes what the writers wrote, and waits until every tenant has thawed.
    #[track_caller]
    pub fn delete_and_thaw(&self) {
        for (_, file) in &self.files {
            fs::remove_file(file).unwrap();
        }
        eventually("every tenant is thawed", || {
            self.volume.sync();
            self.count(|row| row["frozen"] == true) == 0
        });
    }

    fn count(&self, is_wanted: impl Fn(&Value) -> bool) -> usize {
        let overview = self.daemon.awc(&["tenant", "show"]);
        let rows = overview["tenants"].as_array().unwrap().iter();
        rows.filter(|row| is_wanted(row)).count()
    }

    /// A writer that has been told to freeze first finishes the system call that it is in.
    fn have_commands_stopped(&self) -> bool {
        let listed = self.daemon.awc(&["ls", "--workspaces"]);
        let workspaces = listed["workspaces"].as_array().unwrap().iter();
        let cgroups = workspaces.flat_map(|row| row["cgroups"].as_array().unwrap());
        let stopped = cgroups.filter(|cgroup| {
            let events = Path::new(cgroup.as_str().unwrap()).join("cgroup.events");
            fs::read_to_string(events).is_ok_and(|events| events == "populated 1\nfrozen 1\n")
        });
        stopped.count() == self.files.len()
    }
}

/// The bytes of data in a file that was written from its start. Its blocks alone would include XFS's
/// preallocation beyond the end, and its length alone would include a hole that was never written.
fn data_bytes(path: &Path) -> u64 {
    let file = File::open(path).unwrap();
    // Until writeback, btrfs's count of blocks is an estimate.
    file.sync_all().unwrap();
    let metadata = file.metadata().unwrap();
    metadata.len().min(metadata.blocks() * 512)
}
