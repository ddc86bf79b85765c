//! Importing, mounting and reading Debian's Linux source. Each row has its target and says if it is
//! met. Everything lies on one ext4 volume in memory, which takes about 4 GiB.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

mod import;
mod mounted;
#[path = "../common/report.rs"]
mod report;

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, run, tool};
use report::{percentile, row};

const SOURCE: &str = "/usr/src/linux-source-6.1.tar.xz";

struct Bench {
    tree: PathBuf,
    volume: Volume,
    sandbox: Sandbox,
}

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 8192 * MIB);
    run(tool("tar").args(["-xf", SOURCE, "-C"]).arg(volume.path()));
    volume.sync();
    let bench = Bench {
        tree: volume.path().join("linux-source-6.1"),
        volume,
        sandbox,
    };
    let only = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    let parts: [(_, fn(&Bench)); 3] = [
        ("import", import::against_tar),
        ("scaling", import::scaling),
        ("mounted", mounted::measure),
    ];
    for (name, measure) in parts {
        if only.as_ref().is_none_or(|only| only == name) {
            measure(&bench);
        }
    }
}

impl Bench {
    /// Gives `work` a new daemon with an empty store and cache.
    fn with_daemon<T>(&self, work: impl FnOnce(&Daemon) -> T) -> T {
        let state = self.volume.path().join("state");
        let builder = Daemon::builder().state_dir(&state);
        let mut daemon = builder.watch(&[]).ignore_stall().start(&self.sandbox);
        let outcome = work(&daemon);
        assert!(daemon.terminate().success());
        fs::remove_dir_all(state).unwrap();
        outcome
    }
}

fn import_command(daemon: &Daemon, source: &Path, name: &str) -> Command {
    let mut awc = daemon.client(&["import", "--name", name]);
    awc.arg(source);
    awc
}

fn seconds(command: &mut Command) -> f64 {
    let start = Instant::now();
    run(command.stdin(Stdio::null()));
    start.elapsed().as_secs_f64()
}

/// A row for the median of the ratios within pairs of timings, ours first.
fn ratio_row(what: &str, pairs: &[(f64, f64)], peer: &str, most: f64) {
    let of = |pick: fn(&(f64, f64)) -> f64| pairs.iter().map(pick).collect::<Vec<_>>();
    let ratios = of(|(ours, theirs)| ours / theirs);
    let [least, median, greatest] = [0, 50, 100].map(|percent| percentile(&ratios, percent));
    let figures = format!(
        "{median:.2}x ({least:.2} to {greatest:.2}): {:.2} s, {peer} {:.2} s",
        percentile(&of(|pair| pair.0), 50),
        percentile(&of(|pair| pair.1), 50),
    );
    row(what, &figures, &format!("at most {most}x"), median <= most);
}
