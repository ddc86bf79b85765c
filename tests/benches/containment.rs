//! Measures how far full-speed writers get past `quota.max_upper_bytes` without project quotas, how
//! much containment slows a tenant that stays within its limits, and whether it leaves ordinary work
//! alone on a volume that stays at level 3.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

#[path = "common/ratio.rs"]
mod ratio;
#[path = "common/report.rs"]
mod report;

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use awc_tests::{Daemon, Fs, LimitedTenants, MIB, Process, Sandbox, SteadyWork, Volume, run, tool};
use report::{percentile, row};

const LIMIT: u64 = 64 * MIB;
const VOLUME: u64 = 4096 * MIB;
const TRIALS: usize = 10;
const MANY_TENANTS: usize = 40;
const LIMIT_OF_MANY: u64 = 8 * MIB;
const TRIALS_OF_MANY: usize = 3;
const STEADY_FOR: Duration = Duration::from_mins(10);
const PAIRS: usize = 21;
const POLL: Duration = Duration::from_secs(10);

/// A daemon with one workspace, on a volume of its own.
struct Host {
    daemon: Daemon,
    mounted: PathBuf,
    _volume: Volume,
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
            _volume: volume,
        }
    }

    fn under_run(&self, command: &Command) -> Command {
        let mut awc = self.daemon.client(&["run", "job", "--"]);
        awc.arg(command.get_program())
            .args(command.get_args())
            .stderr(Stdio::null());
        awc
    }
}

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let parts: [(_, fn(&Sandbox)); 4] = [
        ("overshoot", overshoot),
        ("polled", polled),
        ("cost", cost),
        ("steady", steady),
    ];
    let names = parts.map(|(name, _)| name);
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|arg| !arg.starts_with('-')));
    if let Some(unknown) = chosen.iter().find(|arg| !names.contains(&arg.as_str())) {
        panic!("there is no part {unknown:?}; choose from {names:?}");
    }
    for (name, measure) in parts {
        if chosen.is_empty() || chosen.iter().any(|arg| arg == name) {
            measure(&sandbox);
        }
    }
}

fn mib_past(limit: u64, bytes: u64) -> f64 {
    bytes.saturating_sub(limit) as f64 / MIB as f64
}

fn overshoot(sandbox: &Sandbox) {
    for fs in Fs::ALL {
        let one = LimitedTenants::start(sandbox, fs, 1, LIMIT);
        for method in ["buffered", "direct", "mmap"] {
            let writer = sandbox.workload(method, LimitedTenants::FILE, 2048 * MIB);
            overshoot_row(&format!("{}, {method}", fs.name()), &one, &writer, TRIALS);
        }
        drop(one);
        let many = LimitedTenants::start(sandbox, fs, MANY_TENANTS, LIMIT_OF_MANY);
        let writer = sandbox.workload("buffered", LimitedTenants::FILE, 2048 * MIB);
        let what = format!("{}, {MANY_TENANTS} tenants", fs.name());
        overshoot_row(&what, &many, &writer, TRIALS_OF_MANY);
    }
}

/// Reports the worst and the median overshoot of all tenants in all trials.
fn overshoot_row(what: &str, tenants: &LimitedTenants<'_>, writer: &Command, trials: usize) {
    let trial = |_| {
        let written = tenants.write_until_frozen(writer);
        tenants.delete_and_thaw();
        written
    };
    let written = (0..trials).flat_map(trial);
    let past = Vec::from_iter(written.map(|bytes| mib_past(tenants.limit(), bytes)));
    let [median, worst] = [50, 100].map(|percent| percentile(&past, percent));
    let figures = format!("worst {worst:.1} MiB (median {median:.1}, {trials} trials)");
    row(
        &format!("overshoot, {what}"),
        &figures,
        "under 32 MiB",
        worst < 32.0,
    );
}

/// Runs a build, a database and log rotation at level 3, on the three filesystems side by side.
fn steady(sandbox: &Sandbox) {
    let mut work = Fs::ALL.map(|fs| SteadyWork::start(sandbox, fs));
    let started = Instant::now();
    while started.elapsed() < STEADY_FOR {
        work.iter_mut().for_each(SteadyWork::hold_at_level_3);
        thread::sleep(Duration::from_millis(250));
    }
    for (fs, work) in Fs::ALL.into_iter().zip(&work) {
        let report = work.report();
        let what = format!(
            "{} min at level 3, {}",
            STEADY_FOR.as_secs() / 60,
            fs.name()
        );
        row(
            &what,
            &report.to_string(),
            "nobody stopped",
            report.is_as_promised(),
        );
    }
}

fn mib_past_the_limit(file: &Path) -> f64 {
    mib_past(LIMIT, file.metadata().unwrap().len())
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
        "overshoot under a 10 s poll, ext4"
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
