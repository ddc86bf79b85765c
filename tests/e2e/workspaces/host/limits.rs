//! Tests the quotas on mounts, mounting under disk pressure, and freeing space on a full volume.

use crate::support::items;
use crate::workspaces::rig::{ALICE, BOB, ROOT, Rig, can, error_of, overlays, path, read};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

fn used(rig: &Rig<'_>, key: &str) -> Value {
    let limits = rig.awc(ROOT, &["limits"]);
    let row = items(&limits["limits"])
        .iter()
        .find(|row| row["key"] == key);
    row.unwrap()["used"].clone()
}

#[test]
fn of_many_racing_mounts_256_succeed_and_come_back() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let quota = "quota.max_mounts_per_tenant = 0\nquota.max_mount_rate_per_second = 0";
    let mut rig = Rig::start(&sandbox, Daemon::builder().config(quota), "");
    let mut refusals = Vec::new();
    for round in 0..11 {
        let start = |index: usize| {
            let uid = [ALICE, BOB][index % 2];
            let mut awc = rig.command(uid, &["mount", "base", "--json"]);
            awc.arg(format!("--name=w{round}-{index}"));
            awc.stdout(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        };
        let racers: Vec<_> = (0..24).map(start).collect();
        let outputs = racers
            .into_iter()
            .map(|racer| racer.wait_with_output().unwrap());
        refusals.extend(outputs.filter(|output| !output.status.success()));
    }
    assert_eq!((overlays(&sandbox).len(), refusals.len()), (256, 8));
    for refusal in refusals {
        let error = error_of(&refusal);
        assert_eq!(
            json!([
                refusal.status.code(),
                error["class"],
                error["key"],
                error["observed"]
            ]),
            json!([75, "capacity", "quota.max_mounts_per_host", 257])
        );
    }
    assert_eq!(items(&rig.awc(ROOT, &["status"])["volumes"]).len(), 1);

    rig.daemon.restart();
    eventually("all are back", || {
        rig.list(ROOT).iter().all(|row| row["state"] == "mounted")
    });
    for row in rig.list(ROOT) {
        assert_eq!(read(path(&row).join("notes")), "base");
    }
    assert_eq!(used(&rig, "quota.max_mounts_per_host"), 256);
    rig.refused(
        ALICE,
        &["mount", "base", "--name=last"],
        75,
        "max_mounts_per_host",
    );
    rig.awc(ALICE, &["unmount", "w0-0"]);
    rig.mount(ALICE, "last");
    assert_eq!(overlays(&sandbox).len(), 256);
}

#[test]
fn each_tenant_has_its_own_counts() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let quota = "quota.max_mounts_per_tenant = 1\nquota.max_workspaces_per_tenant = 2";
    let bobs = "max_mounts_per_tenant = 2\nmax_workspaces_per_tenant = 3";
    let rig = Rig::start(&sandbox, Daemon::builder().config(quota), bobs);
    let next = ["mount", "base", "--name=next"];
    rig.refused(ALICE, &["mount", "missing", "--name=a"], 1, "no snapshot");
    rig.mount(ALICE, "a");
    rig.refused(ALICE, &next, 75, "quota.max_mounts_per_tenant");
    rig.mount(BOB, "a");
    rig.mount(BOB, "b");
    rig.refused(BOB, &next, 75, "tenants[1].max_mounts_per_tenant");

    rig.awc(ALICE, &["unmount", "a"]);
    rig.mount(ALICE, "b");
    rig.refused(
        ALICE,
        &["mount", "--name=a"],
        75,
        "quota.max_mounts_per_tenant",
    );
    rig.awc(ALICE, &["unmount", "b"]);
    rig.refused(ALICE, &next, 75, "quota.max_workspaces_per_tenant");
    rig.awc(ALICE, &["rm", "a"]);
    rig.awc(ALICE, &next);
    assert_eq!(used(&rig, "quota.max_mounts_per_host"), 3);
    let label = [("limit", "quota.max_mounts_per_tenant")];
    assert_eq!(rig.daemon.scrape().sum("awc_refusals_total", &label), 3.0);
}

#[test]
fn a_tenant_that_has_used_its_burst_waits_for_the_rate() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let bobs = "max_mount_rate_per_second = 1\nmax_mount_burst = 2";
    let rig = Rig::start(&sandbox, Daemon::builder(), bobs);
    let attempt = |uid, index| {
        let mut awc = rig.command(uid, &["mount", "base", "--json"]);
        awc.arg(format!("--name=w{index}")).output().unwrap()
    };
    let mut attempts = (0..60).map(|index| (index, attempt(BOB, index)));
    let (index, refusal) = attempts
        .find(|(_, output)| !output.status.success())
        .unwrap();
    let error = error_of(&refusal);
    assert!(index >= 2);
    assert_eq!(
        json!([error["key"], error["burst"], error["retry_after_seconds"]]),
        json!(["tenants[1].max_mount_rate_per_second", 2, 1])
    );
    assert!((0..8).all(|index| attempt(ALICE, index).status.success()));
    eventually("a token has come", || attempt(BOB, index).status.success());
}

#[test]
fn level_3_refuses_writable_mounts_and_a_full_volume_can_be_left() {
    for filesystem in [Fs::Ext4, Fs::Xfs] {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::new(&sandbox, filesystem, 320 * MIB);
        let builder = Daemon::builder().state_dir(volume.path().join("state"));
        let config = "cache.min_free_bytes = \"16MiB\"\npressure.checkpoint_reserve_bytes = 1";
        let mut rig = Rig::start(&sandbox, builder.config(config), "");
        let (job, _) = (rig.mount(ALICE, "job"), rig.mount(ALICE, "clean"));
        rig.mount(ALICE, "kept");
        rig.sh(ALICE, "kept", "echo mine >notes");

        volume.fill_to(14 * MIB);
        rig.daemon.wait_for_level(&volume, "NEW_MOUNTS_DISABLED");
        let error = rig.refused(ALICE, &["mount", "base", "--name=new"], 75, "");
        assert_eq!(error["level"], "NEW_MOUNTS_DISABLED", "{error}");
        let viewer = path(&rig.awc(ALICE, &["mount", "base", "--name=new", "--read-only"]));
        assert_eq!(read(viewer.join("notes")), "base");
        assert!(!can(ALICE, "touch $1/x", &viewer));
        rig.daemon.kill_with_holder();
        rig.daemon.restart();
        for name in ["job", "clean", "kept"] {
            assert_eq!(rig.wait_for_state(name, "mounted")["read_only"], false);
        }
        assert_eq!(rig.wait_for_state("new", "mounted")["read_only"], true);

        let mut hog = File::create(job.join("hog")).unwrap();
        let mut spare = File::create(volume.path().join("spare")).unwrap();
        let fill = |file: &mut File| {
            while file.write_all(&[1; 4096]).is_ok() {}
            volume.sync();
            while file.write_all(&[1; 512]).is_ok() {}
        };
        fill(&mut hog);
        drop(hog);
        eventually("the database refuses writes", || {
            rig.awc(ROOT, &["status"])["database"]["state"] == "refusing"
        });
        for args in [
            &["unmount", "kept"][..],
            &["rm", "clean"],
            &["rm", "job", "--discard"],
        ] {
            fill(&mut spare);
            assert!(fs::write(volume.path().join("proof"), [1; 64 << 10]).is_err());
            rig.awc(ALICE, args);
        }
        assert_eq!(read(rig.home("kept").join("upper/notes")), "mine\n");
        eventually("the space is back", || volume.free_bytes() > 8 * MIB);
    }
}

#[test]
fn a_writable_mount_needs_the_checkpoint_reserve_at_any_level() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("state"));
    let config = "cache.min_free_bytes = \"2MiB\"\npressure.checkpoint_reserve_bytes = \"24MiB\"";
    let rig = Rig::start(&sandbox, builder.config(config), "");
    rig.mount(ALICE, "job");
    rig.awc(ALICE, &["unmount", "job"]);
    volume.fill_to(20 * MIB);
    let error = rig.refused(
        ALICE,
        &["mount", "--name=job"],
        75,
        "checkpoint_reserve_bytes",
    );
    assert_eq!(
        json!([error["level"], error["value"]]),
        json!(["NORMAL", 24 * MIB])
    );
    rig.awc(ALICE, &["mount", "--name=job", "--read-only"]);
}
