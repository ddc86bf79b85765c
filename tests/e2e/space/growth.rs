//! Recent growth, by tenant, file and directory.

use super::{FILESYSTEMS, entry, mebibytes, sh, space_with, volume};
use crate::support::items;
use awc_tests::{Daemon, Sandbox, run};
use std::thread;
use std::time::{Duration, Instant};

#[test]
fn growth_is_new_files_and_appends_but_not_rewrites_or_old_files() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volumes = FILESYSTEMS.map(|fs| volume(&sandbox, fs));
    for volume in &volumes {
        let script = "mkdir db logs cache; head -c 16M /dev/zero | tee db/table > logs/app.log";
        run(&mut sh(volume.path(), script));
        volume.sync();
    }
    let (made, db, app) = (Instant::now(), sandbox.cgroup("db"), sandbox.cgroup("app"));
    let builder = Daemon::builder().watch(&volumes.each_ref()).ignore_stall();
    let daemon = (builder.tenant("db", &db).tenant("app", &app)).start(&sandbox);
    // The period is given in whole seconds, and must begin between the old files and the new ones.
    thread::sleep(Duration::from_secs(4).saturating_sub(made.elapsed()));

    for volume in &volumes {
        let root = volume.path();
        db.run(&mut sh(
            root,
            "dd if=/dev/zero of=db/table bs=1M count=16 conv=notrunc,fsync",
        ));
        let script = "dd if=/dev/zero of=logs/app.log bs=1M count=8 oflag=append conv=notrunc,fsync
            head -c 4M /dev/zero > cache/blob; cd cache; seq 50 | xargs touch";
        app.run(&mut sh(root, script));
        let since = format!("--since={}s", made.elapsed().as_secs() - 1);
        let found = space_with(&daemon, root, &["--fresh", &since]);

        let grown = |name: &str| {
            let directory = entry(&found, "directories", root.join(name));
            let inodes = directory["grown_inodes"].as_u64().unwrap();
            (mebibytes(&directory["grown_bytes"]), inodes)
        };
        assert_eq!(
            ["db", "logs", "cache"].map(grown),
            [(0, 0), (8, 0), (4, 51)],
            "{found:#}"
        );
        let first = &found["tenants"][0];
        assert_eq!(
            (&first["name"], mebibytes(&first["grown_bytes"])),
            (&"app".into(), 12)
        );
        assert_eq!(first["grown_inodes"], 51);
        let mut others = items(&found["tenants"]).iter().skip(1);
        assert!(
            others.all(|one| mebibytes(&one["grown_bytes"]) == 0),
            "{found:#}"
        );
        let log = entry(&found, "files", root.join("logs/app.log"));
        assert_eq!(
            (&log["tenant"], mebibytes(&log["grown_bytes"])),
            (&"app".into(), 8)
        );
    }
}
