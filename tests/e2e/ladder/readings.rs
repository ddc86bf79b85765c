//! Tests when the daemon reads a volume's free space, and how it forecasts the next level.

use crate::support::{mentions, number};
use awc_tests::{Daemon, Fs, MIB, Sandbox, SlowMount, Volume, eventually, eventually_some, run};
use std::fs::File;
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

#[test]
fn a_crossing_is_noticed_through_the_wake_up_ring_alone() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    // Each write method has its own volume. One wake-up leads to several readings, which could hide
    // that the next method caused no wake-up.
    let mut cases = Vec::new();
    let mut daemon = Daemon::builder()
        .ignore_stall()
        .config("pressure.volumes = []\npressure.poll_interval = \"60s\"");
    for (fs, mib) in [(Fs::Ext4, 64), (Fs::Xfs, 320)] {
        for method in ["buffered", "direct", "fallocate"] {
            let volume = Volume::new(&sandbox, fs, mib * MIB);
            volume.fill_to(40 * MIB);
            daemon = daemon.reserve(&volume, 12 * MIB);
            cases.push((method, volume));
        }
    }
    let daemon = daemon.start(&sandbox);

    for (method, volume) in &cases {
        let timer_due = eventually_some("the timer is far off", || {
            let (asked_at, entry) = (Instant::now(), daemon.volume(volume.name()));
            let age = entry["reading_age_seconds"]
                .as_f64()
                .filter(|&age| age < 40.0)?;
            assert_eq!(entry["state"], "NORMAL");
            Some(asked_at + Duration::from_secs_f64(59.0 - age))
        });
        run(&mut sandbox.workload(method, volume.path().join("file"), 5 * MIB));
        daemon.wait_for_level(volume, "CACHE_EVICTION");
        assert!(
            Instant::now() < timer_due,
            "{method} on {} rang no wake-up",
            volume.name()
        );
    }
}

/// These tests skip the QEMU guest: they do not depend on the kernel, and daemons start slowly
/// there.
mod host {
    use super::*;

    #[test]
    fn status_forecasts_the_next_level_only_while_space_is_falling() {
        const STEP: usize = 1 << 18;
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::new(&sandbox, Fs::Ext4, 512 * MIB);
        let daemon = Daemon::builder()
            .watch(&[&volume])
            .ignore_stall()
            .config("pressure.poll_interval = \"100ms\"")
            .start(&sandbox);
        assert!(daemon.volume(volume.name())["forecast"].is_null());

        let mut file = File::create(volume.path().join("log")).unwrap();
        let started = Instant::now();
        let entry = eventually_some("the forecast has the writer's rate", || {
            file.write_all(&vec![0xA5; STEP]).unwrap();
            thread::sleep(Duration::from_millis(50));
            let entry = daemon.volume(volume.name());
            let rate = file.metadata().unwrap().len() as f64 / started.elapsed().as_secs_f64();
            let error = entry["forecast"]["bytes_per_second"].as_f64()? / rate - 1.0;
            (started.elapsed().as_secs() >= 2 && error.abs() < 0.2).then_some(entry)
        });
        let forecast = &entry["forecast"];
        assert_eq!(forecast["next_state"], "CACHE_EVICTION");
        let distance = number(&entry["free_bytes"]) - number(&entry["thresholds_bytes"][0]);
        let seconds = distance / number(&forecast["bytes_per_second"]);
        assert!(
            (number(&forecast["seconds"]) - seconds).abs() < 0.01,
            "{entry}"
        );

        eventually("the forecast ends", || {
            daemon.volume(volume.name())["forecast"].is_null()
        });
    }

    #[test]
    fn a_filesystem_whose_statvfs_hangs_holds_up_no_other() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let (hung, volume) = (
            SlowMount::new(&sandbox),
            Volume::new(&sandbox, Fs::Ext4, 64 * MIB),
        );
        let name = hung.path().to_str().unwrap();
        let start = || {
            let volumes = format!("pressure.volumes = {:?}", [name, volume.name()]);
            Daemon::builder()
                .ignore_stall()
                .config(&volumes)
                .start(&sandbox)
        };
        let is_stale =
            |daemon: &Daemon| mentions(&daemon.volume(name)["notes"], "stopped answering");
        let running = start();
        eventually("it has answered", || {
            running.volume(name)["state"] == "NORMAL"
        });

        hung.set_hung(true);
        eventually("status says that it hangs", || is_stale(&running));
        let started_since = start();
        volume.fill_to(0);
        running.wait_for_level(&volume, "EMERGENCY");
        started_since.wait_for_level(&volume, "EMERGENCY");
        assert!(
            running
                .scrape()
                .sum("awc_volume_reading_age_seconds", &[("volume", name)])
                > 2.0
        );
        eventually(
            "a volume that has never answered is not passed over in silence",
            || mentions(&started_since.awc(&["status"])["warnings"], name),
        );

        hung.set_hung(false);
        eventually("both hear from it again", || {
            !is_stale(&running) && started_since.volume(name)["state"] == "NORMAL"
        });
        assert!(!mentions(&started_since.awc(&["status"])["warnings"], name));
    }
}
