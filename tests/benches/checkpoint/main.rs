//! What a checkpoint costs, on the local store. Each row has its target and says if it is met.
//! Everything lies on one ext4 volume in memory, which takes about 5 GiB.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

#[path = "../common/report.rs"]
mod report;

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Stdio,
    time::Instant,
};

use awc_tests::{Daemon, Fs, MIB, Process, Sandbox, Volume, run, tool};
use report::{percentile, row};

const SOURCE: &str = "/usr/src/linux-source-6.1.tar.xz";
const ROUNDS: usize = 21;
/// Each has a Makefile, and they lie all over the tree.
const DIRECTORIES: [&str; 10] = [
    "arch/x86",
    "block",
    "crypto",
    "drivers/gpu/drm",
    "drivers/net",
    "fs/ext4",
    "kernel",
    "mm",
    "net/ipv4",
    "sound",
];

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 8192 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("state"));
    let daemon = builder.watch(&[]).ignore_stall().start(&sandbox);
    let source = volume.path().join("source");
    let only = std::env::args().skip(1).find(|arg| !arg.starts_with('-'));
    type Part = fn(&Daemon, &Path);
    let parts: [(_, Part); 2] = [("ten_files", ten_files), ("insertion", insertion)];
    for (name, measure) in parts {
        if only.as_ref().is_none_or(|only| only == name) {
            fs::create_dir(&source).unwrap();
            measure(&daemon, &source);
            fs::remove_dir_all(&source).unwrap();
        }
    }
}

fn mount(daemon: &Daemon, name: &str) -> PathBuf {
    let mounted = daemon.awc(&["mount", name, "--name", name]);
    mounted["path"].as_str().unwrap().into()
}

fn ten_files(daemon: &Daemon, source: &Path) {
    run(tool("tar").args(["-xf", SOURCE, "-C"]).arg(source));
    (0..10).for_each(|copy| symlink("linux-source-6.1", source.join(copy.to_string())).unwrap());
    let [(small, frozen), (large, _)] = [1, 10].map(|copies| {
        let name = format!("linux-{copies}");
        let mut tar = tool("tar");
        tar.args(["--hard-dereference", "-cf", "-"])
            .args((0..copies).map(|copy| format!("{copy}/.")));
        let mut tar = tar
            .current_dir(source)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        run(daemon
            .client(&["import", "-", "--name", &name])
            .stdin(tar.stdout.take().unwrap()));
        assert!(tar.wait().unwrap().success());
        checkpoints(daemon, &name, copies)
    });
    let spread = |samples: &[f64]| {
        let [median, worst] = [50, 100].map(|percent| percentile(samples, percent));
        (
            median,
            format!("{median:.0} ms (first {:.0}, worst {worst:.0})", samples[0]),
        )
    };
    let [(small, of_small), (frozen, of_frozen), (large, of_large)] =
        [&small, &frozen, &large].map(|samples| spread(samples));
    row(
        "checkpoint of ten changed files",
        &of_small,
        "under 200 ms",
        small < 200.0,
    );
    row("its freeze", &of_frozen, "under 50 ms", frozen < 50.0);
    let figures = format!("{:.2}x: {of_large}", large / small);
    row(
        "the same in a tree ten times the size",
        &figures,
        "at most 1.5x",
        large <= 1.5 * small,
    );
}

/// The milliseconds that each takes as a command, and of those the ones spent frozen.
fn checkpoints(daemon: &Daemon, name: &str, copies: usize) -> (Vec<f64>, Vec<f64>) {
    let root = mount(daemon, name);
    let mut tenant = daemon.client(&["run", name, "--", "sh", "-c", "echo; exec sleep 600"]);
    let mut tenant = Process::spawn(tenant.stdout(Stdio::piped()));
    tenant.first_line();
    let once = |round| {
        for (index, directory) in DIRECTORIES.iter().enumerate() {
            let path = root.join(format!("{}/{directory}/Makefile", index % copies));
            writeln!(
                File::options().append(true).open(path).unwrap(),
                "# {round}"
            )
            .unwrap();
        }
        let started = Instant::now();
        let saved = daemon.awc(&["checkpoint", name]);
        let elapsed = started.elapsed().as_secs_f64();
        (
            1e3 * elapsed,
            1e3 * saved["frozen_seconds"].as_f64().unwrap(),
        )
    };
    (0..ROUNDS).map(once).unzip()
}

fn insertion(daemon: &Daemon, source: &Path) {
    const SIZE: u64 = 1024 * MIB;
    let mut noise = File::open("/dev/urandom").unwrap().take(SIZE);
    io::copy(&mut noise, &mut File::create(source.join("big")).unwrap()).unwrap();
    daemon.awc(&["import", source.to_str().unwrap(), "--name", "big"]);

    let mut old = File::open(source.join("big")).unwrap();
    let root = mount(daemon, "big");
    let mut new = File::create(root.join("new")).unwrap();
    io::copy(&mut (&mut old).take(SIZE / 3), &mut new).unwrap();
    io::copy(&mut b"a few bytes".chain(old), &mut new).unwrap();
    drop(new);
    fs::rename(root.join("new"), root.join("big")).unwrap();

    let started = Instant::now();
    let stored = daemon.awc(&["checkpoint", "big"])["stored_bytes"]
        .as_f64()
        .unwrap();
    let percent = 100.0 * stored / SIZE as f64;
    let figures = format!(
        "{percent:.3}% ({:.0} KiB, in {:.1} s)",
        stored / 1024.0,
        started.elapsed().as_secs_f64()
    );
    row(
        "upload after an insertion into 1 GiB",
        &figures,
        "under 1%",
        percent < 1.0,
    );
}
