//! Tests the limits on uppers where the daemon enforces them by measuring, without project quotas,
//! and config reloads on SIGHUP.

use crate::containment::site::{Site, disk, is_frozen};
use crate::support::{assert_promtool_accepts, mentions};
use crate::workspaces::rig::{ALICE, BOB, ROOT, read};
use awc_tests::{Fs, MIB, Sandbox, eventually};
use std::fs;

const SIXTEEN: &str = "max_upper_bytes = \"16MiB\"";
/// Puts off the periodic scan, so that only the eBPF probes can alert the daemon to a tenant's
/// growth.
const NO_ROUTINE: &str = "pressure.scan_interval = \"1h\"";

#[test]
fn the_inode_limit_covers_all_workspaces_and_a_reload_raises_it() {
    for fs in [Fs::Ext4, Fs::Xfs] {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = disk(&sandbox, fs, 320 * MIB);
        let toml = format!("quota.max_upper_inodes = 500\n{NO_ROUTINE}");
        let mut site = Site::start(&sandbox, &volume, MIB, &toml, "");
        site.mount(BOB, "first");
        site.mount(BOB, "second");
        site.sh(BOB, "first", "touch $(seq 300)");
        let job = site.job(
            BOB,
            "second",
            &["sh", "-c", "touch $(seq 400); exec sleep 600"],
        );
        assert_eq!(site.wait_until_frozen("bob")["reason"], "upper_inodes");
        let cgroup = site.cgroup_in("second");
        job.wait_for("its limit is 500 inodes");
        let scrape = site.daemon.scrape();
        let labels = [("tenant", "bob"), ("reason", "upper_inodes")];
        assert_eq!(scrape.value("awc_tenant_frozen", &labels), Some(1.0));
        assert_promtool_accepts(&sandbox, &scrape);
        assert!(!mentions(
            &site.awc(ALICE, &["status"])["containment"],
            "bob"
        ));
        assert!(!mentions(&site.awc(ALICE, &["tenant", "show"]), "bob"));

        site.reload("inodes = 500", "inodes = 5000\nnonsense = 1", "refused");
        assert!(mentions(
            &site.awc(ROOT, &["status"])["warnings"],
            "nonsense: unknown key"
        ));
        assert_eq!(site.limit("quota.max_upper_inodes")["value"], 500);
        assert!(is_frozen(&cgroup));

        site.reload("nonsense = 1", "", "applied");
        assert_eq!(site.limit("quota.max_upper_inodes")["value"], 5000);
        job.wait_for("the tenant is thawed");
        assert!(!is_frozen(&cgroup));
    }
}

#[test]
fn a_reload_brings_new_tenants_and_names_what_needs_a_restart() {
    const CAROL: u32 = 61_003;
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 64 * MIB);
    let mut site = Site::start(
        &sandbox,
        &volume,
        MIB,
        "cache.max_bytes = 9000000",
        "# last",
    );
    let cgroup = sandbox.cgroup("carol");
    let write = |name| cgroup.run(&mut sandbox.workload("buffered", volume.path().join(name), MIB));
    write("before");
    let carol = format!(
        "max_mounts_per_tenant = 1\nmax_store_bytes = 1\n[[tenants]]\nname = \"carol\"\nuids = [{CAROL}]\ncgroups = [{:?}]",
        cgroup.name()
    );
    site.edit_config("9000000", "8000000");
    site.reload("# last", &carol, "applied");

    write("after");
    eventually("carol sees her writes", || {
        site.daemon.awc_as(CAROL, &["tenants"])["tenants"][0]["dirtied_bytes"].as_u64() >= Some(MIB)
    });
    site.mount(BOB, "one");
    site.refused(
        BOB,
        &["mount", "base", "--name=two"],
        75,
        "tenants[1].max_mounts_per_tenant",
    );
    site.sh(BOB, "one", "echo new > new");
    site.refused(
        BOB,
        &["checkpoint", "one"],
        75,
        "tenants[1].max_store_bytes",
    );
    assert_eq!(site.limit("cache.max_bytes")["value"], 9_000_000);
    let warnings = site.awc(ROOT, &["status"])["warnings"].take();
    assert!(
        mentions(
            &warnings,
            "but cache.max_bytes can change only with a restart"
        ),
        "{warnings}"
    );
}

#[test]
fn deleted_files_count_while_they_are_open() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(&sandbox, &volume, MIB, NO_ROUTINE, SIXTEEN);
    site.mount(BOB, "job");
    let script = "exec > gone; rm gone; head -c 24M /dev/zero; exec sleep 600";
    let job = site.job(BOB, "job", &["sh", "-c", script]);
    assert!(
        site.wait_until_frozen("bob")["upper_bytes"]
            .as_u64()
            .unwrap()
            > 16 * MIB
    );
    fs::write(site.cgroup_in("job").join("cgroup.kill"), "1").unwrap();
    site.wait_until_thawed("bob");
    drop(job);
}

#[test]
fn rewriting_and_temporary_files_are_not_growth() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(&sandbox, &volume, MIB, "", SIXTEEN);
    site.mount(BOB, "job");
    let script = "for round in $(seq 12); do
            dd if=/dev/zero of=kept bs=1M count=4 conv=notrunc,fsync status=none
            dd if=/dev/zero of=kept bs=1M count=4 conv=notrunc oflag=direct status=none
            head -c 4M /dev/zero > temporary; rm temporary
        done; ln kept one; ln kept two; ln kept three; ln kept four; truncate -s 1G sparse";
    site.sh(BOB, "job", script);
    eventually("its use is known", || {
        (4 * MIB..5 * MIB).contains(&site.standing("bob")["upper_bytes"].as_u64().unwrap())
    });
    assert_eq!((site.actions("freeze"), site.actions("pause")), (0.0, 0.0));
}

#[test]
fn a_scan_finds_a_writer_outside_the_tenant_and_a_thaw_lets_it_tidy_up() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(
        &sandbox,
        &volume,
        MIB,
        "pressure.scan_interval = \"100ms\"",
        SIXTEEN,
    );
    let mounted = site.mount(BOB, "job");
    awc_tests::run(&mut sandbox.workload("fallocate", mounted.join("planted"), 20 * MIB));
    site.wait_until_frozen("bob");

    site.awc(ROOT, &["tenant", "thaw", "bob"]);
    site.sh(BOB, "job", "ls");
    let _job = site.job(
        BOB,
        "job",
        &["sh", "-c", "head -c 4M /dev/zero > more; exec sleep 600"],
    );
    site.wait_until_frozen("bob");
}

#[test]
fn one_fallocate_cannot_pass_the_limit_or_fill_the_volume() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(&sandbox, &volume, 32 * MIB, "", SIXTEEN);
    let mounted = site.mount(BOB, "job");
    site.mount(ALICE, "job");
    let outcome = |uid, script: &str| site.sh(uid, "job", &format!("({script}) 2>&1 || true"));
    let free = volume.free_bytes();
    for script in [
        "fallocate -l 100M big",
        "fallocate --keep-size -l 5G big",
        "fallocate --zero-range -l 17M big",
    ] {
        assert!(outcome(BOB, script).contains("quota exceeded"), "{script}");
    }
    assert!(outcome(ALICE, "fallocate -l 230M big").contains("No space left"));
    let beside = format!("fallocate -l 230M {}/big", volume.name());
    assert!(outcome(ALICE, &beside).contains("No space left"));
    assert!(outcome(BOB, "xfs_io -c 'resvsp 0 100m' big").contains("not supported"));
    assert!(outcome(BOB, "chattr +d big").contains("not supported"));
    assert!(volume.free_bytes() > free - MIB);

    let within =
        "for n in 1 2 3; do fallocate -l 12M f; fallocate -l 12M f; rm f; done; fallocate -l 12M f";
    assert_eq!(outcome(BOB, within), "");
    assert!(outcome(BOB, "fallocate -l 12M g").contains("quota exceeded"));

    let late = "(until [ -e go ]; do sleep 0.05; done; fallocate -l 1M g; fallocate -l 12M h || echo end) > late 2>&1 &";
    site.sh(BOB, "job", late);
    fs::write(mounted.join("go"), "").unwrap();
    eventually("what was left running ends", || {
        read(mounted.join("late")).contains("end")
    });
    assert_eq!(read(mounted.join("late")).matches("failed").count(), 1);
    assert_eq!(mounted.join("g").metadata().unwrap().len(), MIB);
}
