//! The time and memory of an import to the local store.

use std::{
    fs,
    path::PathBuf,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use awc_tests::{Daemon, Process, tool};

use crate::{
    Bench, import_command, ratio_row, row, seconds,
    walks::{GREP, walk},
};

const ROUNDS: usize = 3;

pub(crate) fn against_tar(bench: &Bench) {
    let archive = bench.volume.path().join("tree.tar.zst");
    let mut peak = 0.0_f64;
    let round = |_| {
        // Reads the tree first, because the machine may have dropped it from the page cache.
        seconds(&mut walk(GREP, &bench.tree));
        let (ours, mib) = bench.with_daemon(|daemon| watched_import(bench, daemon));
        peak = peak.max(mib);
        let mut tar = tool("tar");
        tar.args(["--zstd", "-cf"]).arg(&archive).arg(".");
        let theirs = seconds(tar.current_dir(&bench.tree));
        fs::remove_file(&archive).unwrap();
        (ours, theirs)
    };
    let pairs: Vec<_> = (0..ROUNDS).map(round).collect();
    ratio_row("import", &pairs, "tar --zstd", 1.0);
    let figures = format!("{peak:.0} MiB");
    let what = "import's peak memory, daemon and client";
    row(what, &figures, "under 256 MiB", peak < 256.0);
}

/// Returns the import's seconds, and the sum of the client's and the daemon's peak memory in MiB.
fn watched_import(bench: &Bench, daemon: &Daemon) -> (f64, f64) {
    // Resets the daemon's peak memory, so that the peak during its start is not counted.
    fs::write(format!("/proc/{}/clear_refs", daemon.id()), "5").unwrap();
    let mut command = import_command(daemon, &bench.tree, "base");
    let start = Instant::now();
    let mut client = Process::spawn(command.stdout(Stdio::null()));
    let mut client_mib = 0.0;
    let status = loop {
        client_mib = peak_mib(client.id()).unwrap_or(client_mib);
        match client.exited() {
            Some(status) => break status,
            None => thread::sleep(Duration::from_millis(10)),
        }
    };
    let elapsed = start.elapsed().as_secs_f64();
    assert!(status.success());
    (elapsed, client_mib + peak_mib(daemon.id()).unwrap())
}

fn peak_mib(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
}

/// Compares imports of 200,000 and 20,000 files. The files are tiny, so the cost per file dominates.
pub(crate) fn scaling(bench: &Bench) {
    let [large, small] = [200_000, 20_000].map(|files| small_files(bench, files));
    let time = |tree| bench.with_daemon(|daemon| seconds(&mut import_command(daemon, tree, "t")));
    let pairs: Vec<_> = (0..ROUNDS).map(|_| (time(&large), time(&small))).collect();
    ratio_row("import of 200,000 files", &pairs, "20,000 files", 11.0);
    for tree in [large, small] {
        fs::remove_dir_all(tree).unwrap();
    }
}

fn small_files(bench: &Bench, files: u32) -> PathBuf {
    let root = bench.sandbox.new_dir("files");
    for group in 0..files / 100 {
        let dir = root.join(group.to_string());
        fs::create_dir(&dir).unwrap();
        for file in 0..100 {
            fs::write(dir.join(file.to_string()), format!("{group} {file}")).unwrap();
        }
    }
    root
}
