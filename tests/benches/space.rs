//! Measures `awc space` on a million files of ext4, in four shapes: the first answer against `du -x`,
//! later answers, and the memory that the daemon needs for them. The parts are the shapes' names.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

#[path = "common/ratio.rs"]
mod ratio;
#[path = "common/report.rs"]
mod report;

use std::{
    fs::{self, File},
    path::Path,
    time::Instant,
};

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, run, tool};
use report::{percentile, row};

const FILES: u64 = 1_000_000;
const ROUNDS: usize = 5;
const LATER_ANSWERS: usize = 10;

/// Makes the file with this number beneath a directory.
type Shape = fn(&Path, u64);

const SHAPES: [(&str, Shape); 4] = [
    ("tree", |root, number| {
        let directory = root.join(format!("{}/{}", number / 2000, number / 20));
        if number % 20 == 0 {
            fs::create_dir_all(&directory).unwrap();
        }
        File::create(directory.join(format!("file-{number}"))).unwrap();
    }),
    ("flat", |root, number| {
        File::create(root.join(format!("file-{number}"))).unwrap();
    }),
    ("directories", |root, number| {
        fs::create_dir_all(root.join(format!("{}/{number}", number / 1000))).unwrap();
    }),
    ("links", |root, number| {
        let directory = root.join((number / 1000).to_string());
        if number % 1000 == 0 {
            fs::create_dir(&directory).unwrap();
        }
        let file = directory.join(format!("file-{number}"));
        File::create(&file).unwrap();
        fs::hard_link(&file, file.with_extension("link")).unwrap();
    }),
];

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let parts = Vec::from_iter(std::env::args().skip(1).filter(|arg| !arg.starts_with('-')));
    for (name, make) in SHAPES {
        if parts.is_empty() || parts.iter().any(|part| part == name) {
            // With `inline_data` an empty directory takes no block of the device, which is in memory.
            let options = ["-N1100000", "-Oinline_data"];
            let volume = Volume::builder(Fs::Ext4, 2048 * MIB).mkfs_options(&options);
            let volume = volume.mount(&sandbox);
            (0..FILES).for_each(|number| make(volume.path(), number));
            volume.sync();
            measure(&sandbox, &volume, name);
        }
    }
}

/// Each round has a new daemon, and the kernel's caches are warm for both programs.
fn measure(sandbox: &Sandbox, volume: &Volume, shape: &str) {
    let du = || seconds(|| drop(run(tool("du").arg("-sx").arg(volume.path()))));
    let (mut pairs, mut later, mut extra_memory) = (Vec::new(), Vec::new(), 0);
    for round in 0..ROUNDS {
        let builder = Daemon::builder().watch(&[volume]).ignore_stall();
        let daemon = builder.start(sandbox);
        let answer = || {
            seconds(|| {
                let found = &daemon.awc(&["space", volume.name()])["volumes"][0];
                assert!(found["walk"]["inodes"].as_u64() > Some(FILES), "{found}");
            })
        };
        du();
        // This resets the kernel's record of the daemon's peak memory to its present size.
        fs::write(format!("/proc/{}/clear_refs", daemon.id()), "5").unwrap();
        let before = daemon.resident_bytes();
        let theirs = du();
        pairs.push((answer(), theirs));
        for index in 0..LATER_ANSWERS {
            // The later half of the answers are about a volume that has changed since its walk.
            if index >= LATER_ANSWERS / 2 {
                fs::write(
                    volume.path().join(format!("new-{round}-{index}")),
                    [1; 8192],
                )
                .unwrap();
            }
            later.push(answer() * 1000.0);
        }
        daemon.awc(&["space", volume.name(), "--fresh"]);
        extra_memory = extra_memory.max(peak_bytes(&daemon).saturating_sub(before));
    }
    ratio::ratio_row(&format!("{shape}: first answer"), &pairs, "du -x", 1.0);
    let [median, most] = [50, 100].map(|percent| percentile(&later, percent));
    let figures = format!("{median:.0} ms (at most {most:.0} ms)");
    row("  later answers", &figures, "under 100 ms", most < 100.0);
    let figures = format!("{:.1} MiB", extra_memory as f64 / MIB as f64);
    row(
        "  extra peak memory",
        &figures,
        "under 32 MiB",
        extra_memory < 32 * MIB,
    );
}

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

fn peak_bytes(daemon: &Daemon) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.unwrap().split_whitespace().next().unwrap();
    kibibytes.parse::<u64>().unwrap() << 10
}
