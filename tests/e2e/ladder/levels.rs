//! Tests which pressure level a volume is at, the cause that is reported, and when the level falls.

use crate::support::{LEVELS, column, items, number};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use serde_json::json;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

const RELAX_AFTER: Duration = Duration::from_millis(500);
const QUICK: &str = "pressure.relax_after = \"500ms\"\npressure.poll_interval = \"100ms\"";

#[test]
fn filling_a_volume_walks_all_six_levels_and_back() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let [volume, bystander] = [96, 32].map(|mib| Volume::new(&sandbox, Fs::Ext4, mib * MIB));
    let [hog, modest] = ["hog", "modest"].map(|name| sandbox.cgroup(name));
    volume.fill_to(44 * MIB);
    let daemon = Daemon::builder()
        .watch(&[&volume, &bystander])
        .ignore_stall()
        .config(QUICK)
        .reserve(&volume, 12 * MIB)
        .tenant("hog", &hog)
        .tenant("modest", &modest)
        .start(&sandbox);
    let thresholds = [36, 24, 12, 8, 4].map(|mib| mib * MIB);
    assert_eq!(
        daemon.volume(volume.name())["thresholds_bytes"],
        json!(thresholds)
    );

    modest.run(&mut sandbox.workload("buffered", volume.path().join("small"), MIB));
    for (level, threshold) in (1..).zip(thresholds) {
        let bytes = volume.free_bytes() - (threshold - MIB);
        hog.run(&mut sandbox.workload("buffered", volume.path().join(LEVELS[level]), bytes));
        let entry = daemon.wait_for_level(&volume, LEVELS[level]);
        assert_eq!(entry["cause"]["kind"], "free_bytes");
        assert_eq!(
            number(&entry["missing_bytes"]) + number(&entry["free_bytes"]),
            (36 * MIB + 1) as f64
        );
        assert_eq!(entry["reclaimable_bytes"], 0);

        let change = daemon.transitions(&volume).pop().unwrap();
        assert_eq!(change["cause"]["kind"], "free_bytes");
        assert!(
            number(&change["free_bytes"]) <= threshold as f64,
            "{change}"
        );
        assert_eq!(change["top_writers"][0]["tenant"], "hog", "{change}");
        assert_eq!(daemon.awc(&["status"])["state"], LEVELS[level]);
        let scrape = daemon.scrape();
        let of = |volume: &Volume| {
            scrape.value("awc_volume_pressure_state", &[("volume", volume.name())])
        };
        let host = scrape.value("awc_host_disk_pressure_state", &[]);
        assert_eq!(
            [host, of(&volume), of(&bystander)],
            [level, level, 0].map(|n| Some(n as f64))
        );
    }
    for level in (1..6).rev() {
        fs::remove_file(volume.path().join(LEVELS[level])).unwrap();
        volume.sync();
        daemon.wait_for_level(&volume, LEVELS[level - 1]);
    }

    let changes = daemon.transitions(&volume);
    let walk = [0, 1, 2, 3, 4, 5, 4, 3, 2, 1, 0].map(|level| LEVELS[level]);
    assert_eq!(column(&changes, "from"), walk[..10]);
    assert_eq!(column(&changes, "to"), walk[1..]);
    assert_eq!(changes[9]["cause"]["kind"], "recovered");
    assert_eq!(
        daemon.scrape().sum("awc_pressure_transitions_total", &[]),
        10.0
    );
}

/// These tests skip the QEMU guest: they do not depend on the kernel, and daemons start slowly
/// there.
mod host {
    use super::*;

    #[test]
    fn a_level_falls_only_past_the_margin_and_after_the_delay() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::new(&sandbox, Fs::Ext4, 96 * MIB);
        let daemon = Daemon::builder()
            .watch(&[&volume])
            .ignore_stall()
            .config(QUICK)
            .reserve(&volume, 20 * MIB)
            .start(&sandbox);
        for mib in [59, 61, 59, 61] {
            let free = volume.fill_to(mib * MIB);
            eventually("the daemon has read it", || {
                daemon.volume(volume.name())["free_bytes"] == free
            });
            thread::sleep(2 * RELAX_AFTER);
        }
        assert_eq!(
            column(&daemon.transitions(&volume), "to"),
            ["CACHE_EVICTION"]
        );

        // `relax_after` counts from the daemon's last reading of the low free space, so add that
        // reading's age.
        let asked_at = Instant::now();
        let age = number(&daemon.volume(volume.name())["reading_age_seconds"]);
        volume.fill_to(70 * MIB);
        daemon.wait_for_level(&volume, "NORMAL");
        assert!(asked_at.elapsed() + Duration::from_secs_f64(age) >= RELAX_AFTER);
    }

    #[test]
    fn running_out_of_inodes_escalates_with_space_to_spare() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::builder(Fs::Ext4, 64 * MIB)
            .mkfs_options(&["-N2560"])
            .mount(&sandbox);
        volume.fill_to(32 * MIB);
        let daemon = Daemon::builder()
            .watch(&[&volume])
            .ignore_stall()
            .config(QUICK)
            .start(&sandbox);
        let directory = volume.path().join("many");
        let mut names = (0..).map(|number: u32| directory.join(number.to_string()));
        let mut free = daemon.volume(volume.name())["free_inodes"]
            .as_u64()
            .unwrap()
            - 1;
        fs::create_dir(&directory).unwrap();

        for (left, level) in [
            (1025, "NORMAL"),
            (1024, "NEW_MOUNTS_DISABLED"),
            (0, "NEW_MOUNTS_DISABLED"),
        ] {
            while free > left {
                File::create(names.next().unwrap()).unwrap();
                free -= 1;
            }
            eventually("the daemon has read it", || {
                daemon.volume(volume.name())["free_inodes"] == left
            });
            assert_eq!(daemon.volume(volume.name())["state"], level);
        }
        assert_eq!(
            File::create(names.next().unwrap()).unwrap_err().kind(),
            ErrorKind::StorageFull
        );
        assert_eq!(daemon.volume(volume.name())["cause"]["kind"], "free_inodes");

        // A lack of inodes can only raise the level, so a lack of bytes still takes it higher.
        volume.fill_to(MIB / 2);
        daemon.wait_for_level(&volume, "EMERGENCY");
        volume.fill_to(32 * MIB);
        daemon.wait_for_level(&volume, "NEW_MOUNTS_DISABLED");
        fs::remove_dir_all(&directory).unwrap();
        daemon.wait_for_level(&volume, "NORMAL");
    }

    #[test]
    fn reserves_are_as_set_or_a_twentieth_and_roots_blocks_are_not_free() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let state = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
        let other = Volume::builder(Fs::Ext4, 64 * MIB)
            .mkfs_options(&["-m40"])
            .mount(&sandbox);
        other.fill_to(MIB / 2);
        let daemon = Daemon::builder()
            .state_dir(state.path().join("awc"))
            .watch(&[&other])
            .ignore_stall()
            .config("cache.min_free_bytes = \"3 MiB\"\npressure.cache_eviction_free_bytes = \"1g\"")
            .start(&sandbox);

        let entry = daemon.wait_for_level(&state, "CACHE_EVICTION");
        assert_eq!(entry["holds_state"], true);
        assert_eq!(
            entry["thresholds_bytes"],
            json!([1024, 6, 3, 2, 1].map(|mib| mib * MIB))
        );
        let entry = daemon.wait_for_level(&other, "EMERGENCY");
        assert_eq!(entry["free_bytes"], other.free_bytes());
        assert_eq!(
            entry["reserve_bytes"],
            entry["total_bytes"].as_u64().unwrap() / 20
        );
        let status = daemon.awc(&["status"]);
        assert_eq!(
            (items(&status["volumes"]).len(), &status["state"]),
            (2, &json!("EMERGENCY"))
        );
    }
}
