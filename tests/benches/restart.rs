//! Measures the longest wait of a read while the daemon restarts, with 256 mounts and 500,000 cached
//! objects. The reader drops the file from the page cache each time, so every read reaches the daemon.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

#[path = "common/report.rs"]
mod report;

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use nix::{
    fcntl::{PosixFadviseAdvice, posix_fadvise},
    sys::signal::Signal,
};
use report::{percentile, row};

const TENANTS: usize = 4;
const MOUNTS: usize = 256;
const OBJECTS: usize = 500_000;
const ROUNDS: usize = 5;

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::builder(Fs::Ext4, 6144 * MIB).mkfs_options(&["-N700000"]);
    let volume = volume.mount(&sandbox);
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    let builder = builder.config("quota.max_mount_rate_per_second = 0");
    let mut daemon = builder.watch(&[]).ignore_stall().start(&sandbox);
    let files = Vec::from_iter((0..MOUNTS).map(|number| mount(&daemon, &sandbox, number)));
    let file = files.last().unwrap();
    let due = fs::read(file).unwrap();
    assert!(daemon.terminate().success());
    fill_cache(&daemon.state_dir().join("cache/objects"));
    volume.sync();
    daemon.restart();

    for (what, signal) in [("SIGTERM", Signal::SIGTERM), ("SIGKILL", Signal::SIGKILL)] {
        let pauses = [(); ROUNDS].map(|()| {
            wait_until_settled(&daemon);
            longest_read(file, &due, || {
                daemon.signal(signal);
                daemon.wait();
                daemon.restart();
                wait_until_settled(&daemon);
            })
        });
        let [median, worst] = [50, 100].map(|percent| percentile(&pauses, percent));
        let figures = format!("worst {worst:.3} s (median {median:.3}, {ROUNDS} restarts)");
        row(
            &format!("readers' pause, {what}"),
            &figures,
            "under 1 s",
            worst < 1.0,
        );
    }
    daemon.shut_down();
}

/// Mounts a workspace on a new snapshot that holds one file, and returns the path of that file.
fn mount(daemon: &Daemon, sandbox: &Sandbox, number: usize) -> PathBuf {
    let (tree, name) = (sandbox.new_dir("tree"), &format!("n{number}"));
    fs::write(tree.join("file"), name).unwrap();
    let tenant = &format!("--tenant=t{}", number % TENANTS);
    daemon.awc(&[tenant, "import", tree.to_str().unwrap(), "--name", name]);
    let mounted = daemon.awc(&[tenant, "mount", name, "--name", name]);
    Path::new(mounted["path"].as_str().unwrap()).join("file")
}

/// Writes dummy objects. A starting daemon indexes them without reading them, so any content will do.
fn fill_cache(objects: &Path) {
    for number in 0..OBJECTS {
        let name = format!("t{}/{number:064x}", number % TENANTS);
        fs::write(objects.join(name), "x").unwrap();
    }
}

fn wait_until_settled(daemon: &Daemon) {
    eventually("the cache has been counted", || {
        thread::sleep(Duration::from_millis(200));
        daemon.scrape().sum("awc_cache_bytes", &[]) >= OBJECTS as f64 * 4096.0
    });
}

fn longest_read(path: &Path, due: &[u8], work: impl FnOnce()) -> f64 {
    let (file, is_done) = (File::open(path).unwrap(), AtomicBool::new(false));
    let read = || {
        let (mut longest, mut bytes) = (Duration::ZERO, vec![0; due.len()]);
        while !is_done.load(Relaxed) {
            posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
            let started = Instant::now();
            file.read_exact_at(&mut bytes, 0).unwrap();
            longest = longest.max(started.elapsed());
            assert_eq!(bytes, due);
            thread::sleep(Duration::from_millis(1));
        }
        longest.as_secs_f64()
    };
    thread::scope(|scope| {
        let reader = scope.spawn(read);
        work();
        is_done.store(true, Relaxed);
        reader.join().unwrap()
    })
}
