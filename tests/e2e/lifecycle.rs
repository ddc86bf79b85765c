//! Tests how the daemon starts and stops, and how it runs without privileges, BTF, PSI or cgroups.

use crate::support::{assert_near, assert_promtool_accepts, column, fresh_scrape, items, mentions};
use awc_tests::{Daemon, Fs, MIB, NOBODY, Sandbox, Volume};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use std::fs;

#[test]
fn one_daemon_holds_the_state_and_a_killed_one_leaves_nothing_in_the_way() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let cgroup = sandbox.cgroup("writer");
    let mut daemon = Daemon::builder()
        .watch(&[&volume])
        .ignore_stall()
        .tenant("writer", &cgroup)
        .start(&sandbox);

    let mut second = Daemon::builder()
        .state_dir(daemon.state_dir())
        .spawn(&sandbox);
    assert_eq!(second.wait().code(), Some(1));
    let refusal = format!("already running on {:?}", daemon.state_dir());
    assert!(second.log().contains(&refusal), "{}", second.log());
    volume.fill_to(2 * MIB + MIB / 2);
    daemon.wait_for_level(&volume, "NEW_MOUNTS_DISABLED");

    daemon.restart();
    daemon.wait_for_level(&volume, "NEW_MOUNTS_DISABLED");
    let status = daemon.awc(&["status"]);
    assert!(
        items(&status["probes"])
            .iter()
            .all(|probe| probe["attached"] == true),
        "{status:#}"
    );
    cgroup.run(&mut sandbox.workload("buffered", volume.path().join("file"), MIB));
    assert_near(
        "dirtied",
        fresh_scrape(&daemon).usage("writer", &volume).dirtied,
        MIB,
    );

    assert!(daemon.terminate().success());
    assert!(!daemon.socket().exists() && daemon.log().contains("stopping"));
    let orphan = daemon.client(&["status"]).output().unwrap();
    assert!(String::from_utf8_lossy(&orphan.stderr).contains("not listening"));
}

#[test]
fn a_bad_config_stops_the_start_with_the_key_and_the_line() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    for (toml, key) in [
        ("[pressure]\nrelax_afer = \"1s\"", "pressure.relax_afer"),
        (
            "[cache]\nmin_free_bytes = \"plenty\"",
            "cache.min_free_bytes",
        ),
        (
            "cache.min_free_bytes = 300\npressure.emergency_free_bytes = 200",
            "pressure.emergency_free_bytes",
        ),
        (
            "[[tenants]]\nname = \"a\"\n[[tenants]]\nname = \"a\"",
            "tenants[1].name",
        ),
    ] {
        let mut daemon = Daemon::builder().config(toml).spawn(&sandbox);
        assert_eq!(daemon.wait().code(), Some(1));
        let last_line = fs::read_to_string(daemon.config_file())
            .unwrap()
            .lines()
            .count();
        assert!(daemon.log().contains(&format!("line {last_line}: {key}: ")));
        assert!(!daemon.state_dir().exists() && !daemon.socket().exists());
    }
}

#[test]
fn without_privileges_it_says_what_is_missing_and_still_runs_the_ladder() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 64 * MIB);
    let daemon = Daemon::builder()
        .uid(NOBODY)
        .watch(&[&volume])
        .tenant("writer", &sandbox.cgroup("writer"))
        .start(&sandbox);
    let status = daemon.awc_as(NOBODY, &["status"]);
    assert!(
        mentions(&status["warnings"], "no eBPF probe is attached"),
        "{status:#}"
    );
    assert!(!items(&status["probes"]).is_empty());
    for probe in items(&status["probes"]) {
        assert!(
            probe["attached"] == false && mentions(&probe["error"], "CAP_BPF"),
            "{probe}"
        );
    }

    // An I/O stall alone never causes EMERGENCY, so this level shows that the daemon reads free
    // space.
    volume.fill_to(0);
    let entry = daemon.wait_for_level(&volume, "EMERGENCY");
    assert_eq!(column(items(&entry["stall"]), "source"), ["psi"]);
    assert!(daemon.tenant("writer")["dirtied_bytes"].is_null());
    let scrape = daemon.scrape();
    assert!(
        scrape
            .select("awc_tenant_dirtied_bytes_total", &[])
            .is_empty()
    );
    assert_eq!(
        scrape.value("awc_probe_attached", &[("probe", "block_io")]),
        Some(0.0)
    );
    assert_promtool_accepts(&sandbox, &scrape);
    let doctor = daemon.client(&["doctor"]).output().unwrap();
    assert_eq!(doctor.status.code(), Some(1));
}

#[test]
fn without_btf_and_psi_it_says_that_nothing_measures_stall() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Ext4, 32 * MIB);
    for hidden in ["/sys/kernel/btf", "/proc/pressure"] {
        let tmpfs = Some("tmpfs");
        mount(tmpfs, hidden, tmpfs, MsFlags::empty(), None::<&str>).unwrap();
    }
    let daemon = Daemon::builder().watch(&[&volume]).start(&sandbox);
    assert!(mentions(
        &daemon.probe("block_latency")["error"],
        "CONFIG_DEBUG_INFO_BTF"
    ));
    assert!(mentions(&daemon.awc(&["status"])["warnings"], "psi=1"));
    let entry = daemon.wait_for_level(&volume, "NORMAL");
    assert!(
        mentions(&entry["notes"], "nothing measures its stall"),
        "{entry}"
    );
    assert!(
        daemon
            .scrape()
            .select("awc_volume_stall_ratio", &[])
            .is_empty()
    );
}

/// This test skips the QEMU guest: it does not depend on the kernel, and daemons start slowly
/// there.
mod host {
    use super::*;

    #[test]
    fn without_cgroups_the_probes_that_need_none_still_attach() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let mounts = fs::read_to_string("/proc/thread-self/mounts").unwrap();
        for line in mounts.lines().filter(|line| line.contains(" cgroup2 ")) {
            umount2(line.split(' ').nth(1).unwrap(), MntFlags::MNT_DETACH).unwrap();
        }
        let daemon = Daemon::builder()
            .without_cgroups()
            .watch(&[])
            .start(&sandbox);
        assert_eq!(daemon.probe("block_latency")["attached"], true);
        let probe = daemon.probe("dirty_pages");
        assert!(
            probe["attached"] == false && mentions(&probe["error"], "cgroup"),
            "{probe}"
        );
    }
}
