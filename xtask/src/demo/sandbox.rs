//! The demo's sandbox: a daemon with its own volume, socket and cgroups. Each part is removed on
//! drop, and every mount is in this process's own mount namespace.

use crate::host::{self, Run};
use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{io, thread};
use tempfile::TempDir;

pub(super) const VOLUME_MIB: u64 = 512;
pub(super) const RESERVE_MIB: u64 = 90;

/// The fields are dropped in this order.
pub(super) struct Sandbox {
    daemon: ChildGuard,
    _cgroup: Cgroup,
    _tmpfs: Tmpfs,
    dir: TempDir,
    awc: PathBuf,
}

impl Sandbox {
    /// Starts the daemon, which takes a moment to answer.
    pub(super) fn new(programs: &Path) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNS).context("making a mount namespace")?;
        tool("mount").args(["--make-rprivate", "/"]).run()?;
        let dir = tempfile::Builder::new().prefix("awc-demo-").tempdir()?;
        let tmpfs = Tmpfs::mount(dir.path())?;
        let [image, volume, config, log] =
            ["image", "disk", "awcd.toml", "log"].map(|name| dir.path().join(name));
        File::create(&image)?.set_len(VOLUME_MIB << 20)?;
        tool("mkfs.ext4").args(["-q", "-m0"]).arg(&image).run()?;
        let options = "-oloop,X-mount.mkdir";
        tool("mount").arg(options).args([&image, &volume]).run()?;

        let name = dir.path().file_name().unwrap_or_default().to_string_lossy();
        let cgroup = Cgroup::create(&name)?;
        // A JSON string is a TOML string too.
        let settings = format!(
            "state_dir = {}\nsocket = {}\ncgroups.parent = {}\nmetrics.listen = '127.0.0.1:0'\n\
             cache.min_free_bytes = '{RESERVE_MIB}MiB'\npressure.volumes = []\n\
             pressure.relax_after = '1s'\npressure.stall_threshold = '60s'\n\
             [[tenants]]\nname = 'quiet'\n[[tenants]]\nname = 'hog'\n",
            json!(volume.join("awc")),
            json!(dir.path().join("awcd.sock")),
            json!(name),
        );
        fs::write(&config, settings)?;
        let mut awcd = tool(programs.join("awcd"));
        awcd.arg("--config").arg(config).stderr(File::create(log)?);
        Ok(Self {
            daemon: ChildGuard::start(&mut awcd)?,
            _cgroup: cgroup,
            _tmpfs: tmpfs,
            dir,
            awc: programs.join("awc"),
        })
    }

    pub(super) fn is_ready(&mut self) -> Result<bool> {
        if let Some(status) = self.daemon.0.try_wait()? {
            let log = fs::read_to_string(self.dir.path().join("log"))?;
            bail!("awcd ended ({status}):\n{log}");
        }
        Ok(self.awc(&["ls"]).output()?.status.success())
    }

    pub(super) fn awc(&self, args: &[&str]) -> Command {
        let mut awc = tool(&self.awc);
        awc.env("AWC_SOCKET", self.dir.path().join("awcd.sock"));
        awc.args(args);
        awc
    }

    pub(super) fn json(&self, args: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.awc(args).arg("--json").read()?)?)
    }
}

/// A command in a process group of its own, so that Ctrl-C reaches only the demo, which cleans up.
fn tool(program: impl AsRef<Path>) -> Command {
    let mut command = host::command(program.as_ref());
    command.process_group(0).stdin(Stdio::null());
    command
}

/// A child that is killed on drop.
pub(super) struct ChildGuard(Child);

impl ChildGuard {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        let started = command.spawn().map(Self);
        started.with_context(|| format!("cannot start {}", command.get_program().display()))
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let ended = self.0.kill().and_then(|()| self.0.wait());
        report_clean_up("a process", ended.map(drop).map_err(Into::into));
    }
}

/// The tmpfs that holds the volume's image. The loop device is detached with its last mount.
struct Tmpfs(PathBuf);

impl Tmpfs {
    fn mount(dir: &Path) -> Result<Self> {
        let options = ["-ttmpfs", "-omode=755", "tmpfs"];
        tool("mount").args(options).arg(dir).run()?;
        Ok(Self(dir.into()))
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        report_clean_up(
            "the volume",
            tool("umount").arg("--lazy").arg(&self.0).run(),
        );
    }
}

/// The daemon puts the tenants' commands, and the holder of its mounts, beneath this cgroup.
struct Cgroup(PathBuf);

impl Cgroup {
    fn create(name: &str) -> Result<Self> {
        let mut findmnt = tool("findmnt");
        findmnt.args(["--types=cgroup2", "--first-only", "-no", "TARGET"]);
        let path = Path::new(&findmnt.read().context("cgroup v2 is not mounted")?).join(name);
        fs::create_dir(&path).with_context(|| format!("creating {}", path.display()))?;
        Ok(Self(path))
    }

    fn destroy(&self) -> Result<()> {
        fs::write(self.0.join("cgroup.kill"), "1")?;
        let is_gone = (0..600).any(|_| {
            thread::sleep(Duration::from_millis(50));
            remove_cgroups(&self.0).is_ok()
        });
        ensure!(is_gone, "{} still has processes", self.0.display());
        Ok(())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        report_clean_up("the cgroups", self.destroy());
    }
}

fn remove_cgroups(top: &Path) -> io::Result<()> {
    let entries = fs::read_dir(top)?.flatten().map(|entry| entry.path());
    (entries.filter(|path| path.is_dir())).try_for_each(|inner| remove_cgroups(&inner))?;
    fs::remove_dir(top)
}

fn report_clean_up(what: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        eprintln!("cannot clean up {what}: {error:#}");
    }
}
