//! Measures how far a full-speed writer gets past `quota.max_upper_bytes` without project quotas, and
//! how much containment slows a tenant that stays within its limits.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

#[path = "common/ratio.rs"]
mod ratio;
#[path = "common/report.rs"]
mod report;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use awc_tests::{Daemon, Fs, MIB, Process, Sandbox, Volume, eventually, run, tool};
use report::{percentile, row};

const LIMIT: u64 = 256 * MIB;
const VOLUME: u64 = 4096 * MIB;
const TRIALS: usize = 20;
const PAIRS: usize = 21;
const POLL: Duration = Duration::from_secs(10);

/// A daemon with one workspace, on a volume of its own.
struct Host {
    daemon: Daemon,
    mounted: PathBuf,
    volume: Volume,
}

impl Host {
    fn start(sandbox: &Sandbox, toml: &str) -> Self {
        let volume = Volume::new(sandbox, Fs::Ext4, VOLUME);
        let builder = Daemon::builder().state_dir(volume.path().join("awc"));
        let daemon = builder.watch(&[]).config(toml).start(sandbox);
        daemon.awc(&[
            "import",
            sandbox.new_dir("empty").to_str().unwrap(),
            "--name=empty",
        ]);
        let mounted = daemon.awc(&["mount", "empty", "--name=job"])["path"]
            .as_str()
            .unwrap()
            .into();
        Self {
            daemon,
            mounted,
            volume,
        }
    }

    fn under_run(&self, command: &Command) -> Command {
        let mut awc = self.daemon.client(&["run", "job", "--"]);
        awc.arg(command.get_program())
            .args(command.get_args())
            .stderr(Stdio::null());
        awc
    }

    fn is_frozen(&self) -> bool {
        self.daemon.awc(&["tenant", "show"])["tenants"][0]["frozen"] == true
    }
}

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    overshoot(&sandbox);
    polled(&sandbox);
    cost(&sandbox);
}

fn mib_past_the_limit(file: &Path) -> f64 {
    (file.metadata().unwrap().blocks() * 512).saturating_sub(LIMIT) as f64 / MIB as f64
}

fn overshoot(sandbox: &Sandbox) {
    let host = Host::start(sandbox, &format!("quota.max_upper_bytes = {LIMIT}"));
    let file = host.mounted.join("file");
    for method in ["buffered", "direct", "mmap"] {
        let trial = |_| {
            let writer =
                Process::spawn(&mut host.under_run(&sandbox.workload(method, &file, 2048 * MIB)));
            eventually("it is frozen", || host.is_frozen());
            thread::sleep(Duration::from_millis(100));
            let past = mib_past_the_limit(&file);
            drop(writer);
            fs::remove_file(&file).unwrap();
            eventually("it is thawed", || {
                host.volume.sync();
                !host.is_frozen()
            });
            past
        };
        let past = Vec::from_iter((0..TRIALS).map(trial));
        let [median, worst] = [50, 100].map(|percent| percentile(&past, percent));
        let figures = format!("worst {worst:.1} MiB (median {median:.1}, {TRIALS} trials)");
        row(
            &format!("overshoot past a limit, {method}"),
            &figures,
            "under 32 MiB",
            worst < 32.0,
        );
    }
}

/// Shows how far the buffered writer would get if its usage were only polled every ten seconds. On
/// average a writer crosses the limit half way between two polls, so it gets five more seconds.
fn polled(sandbox: &Sandbox) {
    let host = Host::start(sandbox, "pressure.dry_run = true");
    let file = host.mounted.join("file");
    let mut writer =
        Process::spawn(&mut host.under_run(&sandbox.workload("buffered", &file, 2 * VOLUME)));
    while !file.exists() || mib_past_the_limit(&file) == 0.0 {
        thread::sleep(Duration::from_millis(1));
    }
    let crossed = Instant::now();
    while crossed.elapsed() < POLL / 2 && writer.exited().is_none() {
        thread::sleep(Duration::from_millis(1));
    }
    let (past, took) = (mib_past_the_limit(&file), crossed.elapsed().as_secs_f64());
    let end = match writer.exited() {
        Some(_) => format!("the volume was full after {took:.1} s"),
        None => format!("stopped after {took:.1} s"),
    };
    println!(
        "{:<42} {past:.0} MiB: {end}",
        "  the same under a 10 s poll"
    );
}

/// Times each job with containment on and off. For "off", the job runs in a workspace with no limit,
/// and not under `awc run`. Each job times itself, so the start of `awc run` is not counted.
fn cost(sandbox: &Sandbox) {
    let on = Host::start(
        sandbox,
        "quota.max_upper_bytes = \"2GiB\"\nquota.max_upper_inodes = 100000",
    );
    let off = Host::start(sandbox, "pressure.dry_run = true");
    let large = "dd if=/dev/zero of=out bs=128k count=4096 status=none";
    let small = "mkdir out; head -c 40M /dev/zero | split -a4 -b4k - out/";
    for (what, job) in [("512 MiB written", large), ("10,000 small files", small)] {
        let script = format!(
            "from=$(date +%s%N); {job}; echo $(($(date +%s%N) - from)); rm -r out; sync -f ."
        );
        let mut sh = tool("sh");
        sh.args(["-ec", &script]).current_dir(&off.mounted);
        let seconds = |command: &mut Command| run(command).trim().parse::<f64>().unwrap() / 1e9;
        let pair = |number: usize| match number % 2 {
            0 => (seconds(&mut on.under_run(&sh)), seconds(&mut sh)),
            _ => {
                let theirs = seconds(&mut sh);
                (seconds(&mut on.under_run(&sh)), theirs)
            }
        };
        let pairs = Vec::from_iter((0..PAIRS).map(pair));
        ratio::ratio_row(&format!("containment on, {what}"), &pairs, "off", 1.02);
    }
}
