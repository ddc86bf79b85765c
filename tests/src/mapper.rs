//! A dm-delay device on top of another device. Use it only in the guest, because a test that is
//! killed leaves the device behind.

use crate::{run, tool};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

pub(crate) struct DelayDevice {
    name: String,
    /// The device's table, without the delay that ends it.
    target: String,
}

impl DelayDevice {
    pub(crate) fn create(beneath: &Path) -> Self {
        let device = beneath.file_name().unwrap().to_str().unwrap();
        let sectors = fs::read_to_string(format!("/sys/class/block/{device}/size")).unwrap();
        let mapper = Self {
            name: format!("awc-test-{device}"),
            target: format!("0 {} delay {} 0", sectors.trim(), beneath.display()),
        };
        run(&mut mapper.load("create", Duration::ZERO));
        mapper
    }

    pub(crate) fn path(&self) -> PathBuf {
        Path::new("/dev/mapper").join(&self.name)
    }

    pub(crate) fn set_delay(&self, delay: Duration) {
        run(&mut self.load("reload", delay));
        run(self.dmsetup("resume").arg("--nolockfs"));
    }

    /// Suspends the device but does not freeze the filesystem, so that requests wait at the device.
    pub(crate) fn suspend(&self) {
        run(self.dmsetup("suspend").arg("--nolockfs"));
    }

    /// Ends a suspension, for clean-up.
    pub(crate) fn release(&self) {
        self.dmsetup("resume").output().ok();
    }

    fn load(&self, verb: &str, delay: Duration) -> Command {
        let mut command = self.dmsetup(verb);
        command.args(["--table", &format!("{} {}", self.target, delay.as_millis())]);
        command
    }

    fn dmsetup(&self, verb: &str) -> Command {
        let mut command = tool("dmsetup");
        command.args([verb, &self.name]);
        command
    }
}

impl Drop for DelayDevice {
    fn drop(&mut self) {
        self.dmsetup("remove").arg("--deferred").output().ok();
    }
}
