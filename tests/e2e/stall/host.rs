//! Tests stall detection on a plain disk. `guest.rs` does the same for partitions and
//! device-mapper.

use super::{check_hang, check_slowness, share, slow_ext4, watching};
use crate::support::{column, fio, items};
use awc_tests::{Fs, MIB, Process, Sandbox, Volume, eventually};
use std::time::{Duration, Instant};

#[test]
fn a_hung_device_raises_the_level_while_it_hangs() {
    check_hang(slow_ext4());
}

#[test]
fn a_slow_device_raises_the_level_while_it_is_slow() {
    check_slowness(slow_ext4(), Duration::from_millis(30), 0.85);
}

#[test]
fn psi_alone_raises_the_level_when_it_is_forced() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = slow_ext4().mount(&sandbox);
    let daemon = watching(&[&volume])
        .config("pressure.stall_source = \"psi\"\npressure.prefetch_disabled_psi_some_bp = 500")
        .start(&sandbox);
    volume.hang();
    let _writer = Process::spawn(&mut sandbox.workload("direct", volume.path().join("file"), MIB));
    eventually("the level rises", || {
        !daemon.transitions(&volume).is_empty()
    });

    let cause = daemon.transitions(&volume)[0]["cause"].take();
    assert!(
        cause["message"]
            .as_str()
            .unwrap()
            .contains("(psi), at or above 5%"),
        "{cause}"
    );
    assert_eq!(
        column(items(&daemon.volume(volume.name())["stall"]), "source"),
        ["psi"]
    );
    volume.set_delay(Duration::ZERO);
}

#[test]
fn a_healthy_device_under_full_load_stays_normal() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 512 * MIB);
    let daemon = watching(&[&volume]).start(&sandbox);
    let mut load = [
        (
            "random",
            "--size=64m --rw=randrw --direct=1 --ioengine=libaio --iodepth=64",
        ),
        ("stream", "--size=128m --rw=write --bs=1m --fsync=32"),
    ]
    .map(|(file, job)| Process::spawn(&mut fio(&volume.path().join(file), job)));

    let before = volume.device().stat();
    eventually("the load has begun", || {
        volume.device().stat().reads > before.reads + 1000
    });
    let started = Instant::now();
    eventually("a whole window has passed under load", || {
        let entry = daemon.volume(volume.name());
        assert_eq!(entry["state"], "NORMAL", "{entry}");
        assert!(share(&entry, "ebpf", "full") < 0.5, "{entry}");
        started.elapsed() > Duration::from_secs(11)
    });
    assert!(load.iter_mut().all(|fio| fio.exited().is_none()));
    assert!(daemon.transitions(&volume).is_empty());
}
