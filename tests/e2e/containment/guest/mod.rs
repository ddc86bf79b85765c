//! Tests containment with project quotas and on btrfs, using the QEMU guest's kernel.

mod project_ids;

use super::hogs::{Hog, RESERVE, VOLUME, beside_a_victim};
use super::site::Site;
use crate::workspaces::rig::{BOB, can};
use awc_tests::{Fs, MIB, Sandbox, Volume, eventually, run, tool};
use std::fs;

fn with_quotas(sandbox: &Sandbox, bytes: u64) -> Volume {
    Volume::builder(Fs::Ext4, bytes)
        .mkfs_options(&["-Oquota,project", "-I256", "-N8192", "-Jsize=4"])
        .mount_options("prjquota")
        .mount(sandbox)
}

#[test]
#[ignore = "needs the QEMU guest"]
fn a_project_quota_stops_every_kind_of_hog() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = with_quotas(&sandbox, VOLUME);
    let limits = "max_upper_bytes = \"6MiB\"\nmax_upper_inodes = 100";
    let site = Site::start(&sandbox, &volume, RESERVE, "", limits);
    let mounted = site.mount(BOB, "hog");
    beside_a_victim(&site, || {
        let alone = [
            "buffered",
            "direct",
            "mmap",
            "fallocate",
            "tiny-files",
            "open-then-unlink",
        ];
        for (method, count) in alone
            .map(|method| (method, 1))
            .into_iter()
            .chain([("buffered", 8)])
        {
            // The hogs do not run as root, who can exceed a project quota by writing through a
            // mapping.
            let start =
                |number| Hog::start(&site, (BOB, "bob"), method, &format!("out{number}"), 1);
            let mut hogs = Vec::from_iter((0..count).map(start));
            for hog in &mut hogs {
                // A write through a mapping cannot return an error, so the mmap hog dies of SIGBUS.
                eventually(method, || {
                    hog.job.output().to_lowercase().contains("quota exceeded")
                        || hog.job.process.exited().is_some()
                });
            }
            let synced: u64 = hogs.iter().map(|hog| hog.check(&site)).sum();
            assert!(
                synced < 6 && (synced > 0 || count > 1),
                "{method}: {synced}"
            );
            drop(hogs);
            site.wait_for("hog", |row| row["cgroups"] == serde_json::json!([]));
            run(tool("sh").args(["-c", "rm -rf out*"]).current_dir(&mounted));
        }
    });
    assert_eq!(
        site.limit("quota.max_upper_bytes")["how"],
        "project quota: refuses the write"
    );
    assert_eq!(site.actions("freeze"), 0.0);
}

#[test]
#[ignore = "needs the QEMU guest"]
fn a_project_quota_follows_reloads_and_emergency_and_cannot_be_left() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = with_quotas(&sandbox, 128 * MIB);
    let mut site = Site::start(
        &sandbox,
        &volume,
        24 * MIB,
        "",
        "max_upper_bytes = \"2MiB\"",
    );
    let mounted = site.mount(BOB, "job");
    let can_write = |mib: u64| {
        can(
            BOB,
            &format!("trap 'rm $1/new' EXIT; head -c {mib}M /dev/zero > $1/new"),
            &mounted,
        )
    };
    assert!(can_write(1) && !can_write(3));
    site.reload("2MiB", "4MiB", "applied");
    eventually("the new limit is set", || can_write(3));

    volume.fill_to(7 * MIB);
    eventually("emergency caps it", || !can_write(3));
    fs::remove_file(volume.path().join("filler")).unwrap();
    volume.sync();
    eventually("the cap is lifted", || can_write(3));

    // Outside `awc run`, a file's owner can move the file to another project and so escape the
    // quota. The daemon's scan then finds the excess and freezes the tenant.
    let leave = "chattr -P . || echo refused; touch f; chattr -p 7 f || echo refused";
    assert_eq!(site.sh(BOB, "job", leave), "refused\nrefused\n");
    assert!(can(
        BOB,
        "chattr -p 7 $1/f; head -c 16M /dev/zero >> $1/f",
        &mounted
    ));
    assert_eq!(site.wait_until_frozen("bob")["reason"], "upper_bytes");
}

#[test]
#[ignore = "needs the QEMU guest"]
fn on_btrfs_a_fallocate_beside_the_workspace_cannot_fill_the_volume() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::new(&sandbox, Fs::Btrfs, 512 * MIB);
    let site = Site::start(&sandbox, &volume, 32 * MIB, "", "");
    site.mount(BOB, "job");
    std::os::unix::fs::chown(volume.path(), Some(BOB), None).unwrap();
    let nearly_all = volume.free_bytes() - 8 * MIB;
    let script = format!(
        "fallocate -l {nearly_all} {}/big 2>&1 || true",
        volume.name()
    );
    let output = site.sh(BOB, "job", &script);
    assert!(output.contains("No space left"), "{output}");
    assert!(volume.free_bytes() > nearly_all / 2);
    eventually("the refusal was the daemon's", || {
        site.actions("refuse_allocation") == 1.0
    });
}
