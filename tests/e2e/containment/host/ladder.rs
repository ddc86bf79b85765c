//! Tests that each pressure level's action begins and ends as a writer outside AWC takes space and
//! gives it back.

use crate::containment::site::{Site, disk, is_frozen};
use crate::support::{LEVELS, mentions, number};
use crate::workspaces::rig::{ALICE, BOB, ROOT, path, read, text};
use awc_tests::{Fs, MIB, Sandbox, eventually, run, tool};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

const RESERVE: u64 = 48 * MIB;
const ON_DEMAND: &str = "cache.max_read_ahead_bytes = 0\ncache.learned_prefetch = false";

/// Imports a snapshot for alice whose one file, `data`, holds `mib` MiB of random bytes.
fn import(site: &Site<'_>, name: &str, mib: u64) {
    let tree = site.dir_of(ALICE);
    run(tool("sh")
        .args(["-c", &format!("head -c {mib}M /dev/urandom > data")])
        .current_dir(&tree));
    site.awc(ALICE, &["import", text(&tree), "--name", name]);
}

fn data_of(site: &Site<'_>, name: &str) -> PathBuf {
    import(site, name, 1);
    path(&site.awc(ALICE, &["mount", name, "--name", name])).join("data")
}

fn one_hit_bytes(site: &Site<'_>) -> f64 {
    site.daemon
        .scrape()
        .sum("awc_cache_bytes", &[("segment", "one_hit")])
}

/// Brings the volume to `level`. It fills the volume repeatedly, because cache eviction gives some
/// space back at first.
#[track_caller]
fn go_to(site: &Site<'_>, level: usize) {
    let free = [170, 130, 80, 42, 26, 12][level] * MIB;
    eventually(LEVELS[level], || {
        site.volume.fill_to(free);
        site.daemon.volume(site.volume.name())["state"] == LEVELS[level]
    });
}

#[test]
fn each_level_adds_its_action_and_takes_it_back() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(&sandbox, &volume, RESERVE, ON_DEMAND, "");
    let [warm, demanded, cold] = ["warm", "demanded", "cold"].map(|name| data_of(&site, name));
    import(&site, "spare", 8);
    site.awc(ALICE, &["prefetch", "spare"]);
    site.awc(ALICE, &["cache", "pin", "warm"]);
    let mounted = site.mount(BOB, "job");
    let script = "echo started; until [ -e go ]; do sleep 0.05; done; head -c 3M /dev/zero > more; exec sleep 600";
    let job = site.job(BOB, "job", &["sh", "-c", script]);
    job.wait_for("started");
    let cgroup = site.cgroup_in("job");
    go_to(&site, 0);
    eventually("it is cached", || one_hit_bytes(&site) >= (8 * MIB) as f64);

    go_to(&site, 1);
    eventually("level 1 evicts", || one_hit_bytes(&site) < MIB as f64);

    go_to(&site, 2);
    site.refused(
        ALICE,
        &["prefetch", "spare"],
        75,
        "pressure.prefetch_disabled_free_bytes",
    );
    fs::read(demanded).unwrap();
    site.mount(ALICE, "at-level-2");

    go_to(&site, 3);
    site.refused(ALICE, &["mount", "base", "--name=new"], 75, LEVELS[3]);
    assert_eq!(site.actions("warn"), 0.0);

    go_to(&site, 4);
    job.wait_for("UPPER_WRITES_AT_RISK: writes to it may soon fail with ENOSPC");
    eventually("the platform is warned", || {
        site.daemon.log().contains("may soon fail with ENOSPC")
    });
    assert!(site.actions("warn") > 0.0);
    let shortest = site
        .command(ALICE, &["run", "warm", "touch", "still-writable"])
        .output()
        .unwrap();
    assert!(
        shortest.status.success() && String::from_utf8_lossy(&shortest.stderr).contains(LEVELS[4])
    );

    go_to(&site, 5);
    assert_eq!(
        fs::read(&cold).unwrap_err().raw_os_error(),
        Some(nix::libc::EIO)
    );
    assert!(!is_frozen(&cgroup), "it has not grown");
    fs::write(mounted.join("go"), "").unwrap();
    site.wait_until_frozen("bob");
    assert!(is_frozen(&cgroup));
    fs::read(&warm).unwrap();
    site.sh(
        ALICE,
        "warm",
        "cat data > /dev/null; rm still-writable data",
    );

    go_to(&site, 4);
    site.wait_until_thawed("bob");
    assert!(!is_frozen(&cgroup));
    eventually("cold reads are back", || fs::read(&cold).is_ok());
    go_to(&site, 3);
    eventually("the warning ends", || {
        !mentions(&site.awc(BOB, &["tenant", "show"]), "ENOSPC")
    });
    go_to(&site, 2);
    site.mount(ALICE, "new");
    go_to(&site, 1);
    site.awc(ALICE, &["prefetch", "cold"]);
    go_to(&site, 0);
    site.awc(ALICE, &["prefetch", "spare"]);
    eventually("the cache keeps things again", || {
        one_hit_bytes(&site) >= (8 * MIB) as f64
    });
}

#[test]
fn a_stranger_that_fills_the_volume_is_named_and_costs_only_the_cache() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(
        &sandbox,
        &volume,
        RESERVE,
        ON_DEMAND,
        "max_upper_bytes = \"8MiB\"",
    );
    import(&site, "spare", 8);
    site.awc(ALICE, &["prefetch", "spare"]);
    let mounted = site.mount(BOB, "job");
    site.sh(BOB, "job", "echo unsaved > mine");
    site.mount(BOB, "idle");
    site.sh(BOB, "idle", "echo unsaved > mine");
    site.awc(BOB, &["unmount", "idle"]);
    let job = site.job(BOB, "job", &["sh", "-c", "echo started; exec sleep 600"]);
    job.wait_for("started");
    eventually("it is cached", || one_hit_bytes(&site) >= (8 * MIB) as f64);

    let (stranger, file) = (
        sandbox.cgroup("stranger.service"),
        volume.path().join("log"),
    );
    eventually("the volume is full and the cache has given way", || {
        let mut sh = tool("sh");
        stranger.run(sh.args(["-c", "cat /dev/zero >> $0 || true"]).arg(&file));
        let now = site.daemon.volume(volume.name());
        now["state"] == LEVELS[5]
            && now["reclaimable_bytes"] == 0
            && number(&now["free_bytes"]) < MIB as f64
    });
    let emergency = site.daemon.transitions(&volume).pop().unwrap();
    assert_eq!(emergency["top_writers"][0]["tenant"], "stranger.service");
    assert_eq!(one_hit_bytes(&site), 0.0);

    // If the daemon were stuck in a loop, these counters or its log would change within a second.
    let activity = || {
        let scrape = site.daemon.scrape();
        let counters = [
            "awc_containment_actions_total",
            "awc_pressure_transitions_total",
            "awc_fetch_demand_admitted_total",
        ];
        (
            counters.map(|name| scrape.sum(name, &[])),
            site.daemon.log().len(),
        )
    };
    eventually("the daemon is at rest", || {
        let before = activity();
        std::thread::sleep(Duration::from_secs(1));
        activity() == before
    });
    assert_eq!(site.actions("freeze"), 0.0);
    assert_eq!(read(mounted.join("mine")), "unsaved\n");

    fs::remove_file(file).unwrap();
    site.daemon.wait_for_level(&volume, LEVELS[0]);
    site.awc(BOB, &["mount", "--name=idle"]);
    assert_eq!(
        site.sh(BOB, "idle", "echo more >> mine; cat mine notes"),
        "unsaved\nmore\nbase"
    );
    site.awc(ROOT, &["--tenant=bob", "checkpoint", "job"]);
}
