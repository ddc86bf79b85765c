//! Tests the clean-up of staging files, to which a local store writes objects before it names them.

use super::*;
use awc_tests::{Fs, Process, Volume, eventually, eventually_some};
use nix::sys::signal::Signal;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

fn staging_files(packs: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(packs).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(entries.filter_map(|entry| {
        let is_staged = entry.file_name().to_str()?.contains('#');
        (is_staged && entry.metadata().ok()?.len() > 0).then(|| entry.path())
    }));
    found.sort();
    found
}

fn is_stopped(daemon: &Daemon) -> bool {
    let mut tasks = fs::read_dir(format!("/proc/{}/task", daemon.id()))
        .unwrap()
        .flatten();
    tasks.all(|task| {
        let stat = fs::read_to_string(task.path().join("stat"));
        stat.is_ok_and(|stat| stat.contains(") T "))
    })
}

/// Pauses the daemon with SIGSTOP while it is writing a pack, and returns its staging files.
fn stop_while_writing(sandbox: &Sandbox, daemon: &mut Daemon, packs: &Path) -> Vec<PathBuf> {
    let mut command = import(sandbox, daemon, "interrupted", 2 * MIB);
    command.arg("--replace");
    eventually_some("the daemon is stopped while it writes", || {
        let mut running = Process::spawn(&mut command);
        while staging_files(packs).is_empty() && running.exited().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        daemon.signal(Signal::SIGSTOP);
        eventually("every thread has stopped", || is_stopped(daemon));
        let staged = staging_files(packs);
        if staged.is_empty() {
            daemon.signal(Signal::SIGCONT);
            running.wait();
        }
        (!staged.is_empty()).then_some(staged)
    })
}

#[test]
fn staging_files_go_when_their_writer_has_died_and_not_before() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    // The delay makes each sync last long enough for the test to stop the daemon during one.
    let volume = Volume::builder(Fs::Ext4, 256 * MIB).slow().mount(&sandbox);
    volume.set_delay(Duration::from_millis(10));
    let config = format!("store.url = \"file://{}\"", volume.path().display());
    let start = || start(&sandbox, Daemon::builder().config(&config));
    let packs = volume.path().join("tenants/default/packs");

    let mut writer = start();
    let staged = stop_while_writing(&sandbox, &mut writer, &packs);
    let other = start();
    other.awc(&["gc"]);
    assert_eq!(staging_files(&packs), staged);

    writer.kill_with_holder();
    let bytes: u64 = staged
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum();
    let planned = other.awc(&["gc", "--dry-run"]);
    assert_eq!(staging_files(&packs), staged);
    let done = other.awc(&["gc"]);
    assert_eq!(staging_files(&packs), [""; 0].map(PathBuf::from));
    for report in [planned, done] {
        assert_eq!(report["staging_files"], staged.len());
        assert_eq!(report["bytes"], bytes);
    }

    // A starting daemon also removes staging files. Those of an earlier release have no lock, so
    // they are removed only when they are a day old.
    let [old, recent] = ["old#1", "recent#1"].map(|name| packs.join(name));
    let operators = volume.path().join("notes#1");
    for (path, hours) in [(&old, 25), (&recent, 23), (&operators, 25)] {
        fs::write(path, "part").unwrap();
        let written = SystemTime::now() - Duration::from_hours(hours);
        File::open(path).unwrap().set_modified(written).unwrap();
    }
    fs::write(&staged[0], "part").unwrap();
    writer.restart();
    eventually("the start has swept", || {
        writer.log().contains("staging files")
    });
    assert_eq!(staging_files(&packs), [recent]);
    assert!(operators.exists());
}
