//! Tests that the culprit is the tenant that used up what ran short, and not the one that writes most.

use super::server::{
    NORMAL_FREE, Server, keep_checking, logger, sh, volume_with, wait_for_more_logs,
};
use crate::support::{items, number};
use awc_tests::{Fs, MIB, Sandbox, Volume, eventually, eventually_some, on_each_filesystem, run};
use std::fs;

on_each_filesystem!(
    a_growing_log_is_blamed_and_not_a_database_that_rewrites_more,
    a_maker_of_empty_files_is_not_mistaken_for_the_logger_beside_it,
    nobody_is_blamed_for_a_disk_that_was_full_before_the_daemon_started,
);

fn a_growing_log_is_blamed_and_not_a_database_that_rewrites_more(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, NORMAL_FREE + 32 * MIB);
    let create = "sqlite3 db 'create table t as
        select randomblob(4000) as v from generate_series(1, 8192)'";
    run(&mut sh(&volume, create));
    let server = Server::start(sandbox, &volume);

    let rewrite = "sqlite3 db 'pragma journal_mode = off; update t set v = randomblob(4000)'";
    for _ in 0..10 {
        server.run("app.service", "yes 'GET / 200' | head -c 22M >> app.log");
        server.run("db.service", rewrite);
    }

    let grown = server.wait_for_growth("app.service", "grown_bytes", 216 * MIB);
    assert!(grown < 224 * MIB, "the log grew by 220 MiB, not {grown}");
    let database = server.daemon.tenant("db.service");
    assert!(number(&database["dirtied_bytes"]) > grown as f64);
    assert!(
        number(&database["grown_bytes"]).abs() < MIB as f64,
        "{database:#}"
    );
    server.wait_for_blame("app.service", "bytes");
    assert_eq!(server.space()["tenants"][0]["name"], "app.service");
}

fn a_maker_of_empty_files_is_not_mistaken_for_the_logger_beside_it(sandbox: &Sandbox, fs: Fs) {
    // Both options leave about ten thousand inodes.
    let few_inodes: &[_] = match fs {
        Fs::Ext4 => &["-N10240"],
        Fs::Xfs => &["-imaxpct=1"],
        Fs::Btrfs => &[],
    };
    let volume = Volume::builder(fs, 512 * MIB)
        .mkfs_options(few_inodes)
        .mount(sandbox);
    if fs == Fs::Btrfs {
        // btrfs has no inode total, and stores empty files in its bytes. So bytes are short instead.
        volume.fill_to(64 * MIB);
    }
    let server = Server::with(sandbox, &volume, 32 * MIB, |builder| builder);
    let quiet = server.spawn("logger.service", &logger("quiet.log", 4));
    wait_for_more_logs(&quiet);

    let spool = "mkdir spool; cd spool; seq 12000 | xargs touch 2> /dev/null || true; ls | wc -l";
    let made: u64 = server.run("mail.service", spool).trim().parse().unwrap();
    let counted = server.wait_for_growth("mail.service", "grown_inodes", made);
    assert_eq!(counted, made + 1, "the files and their directory");
    wait_for_more_logs(&quiet);

    if fs == Fs::Btrfs {
        assert_eq!(made, 12_000);
        return keep_checking(|| {
            let status = server.status();
            assert_ne!(status["state"], "NORMAL");
            assert_ne!(status["culprit"]["tenant"], "logger.service");
            assert!(status["inodes_full_in_seconds"].is_null(), "{status:#}");
        });
    }
    eventually("no inode is left", || server.status()["free_inodes"] == 0);
    server.wait_for_blame("mail.service", "inodes");
    keep_checking(|| {
        let status = server.status();
        assert_eq!(status["culprit"]["tenant"], "mail.service");
        assert!(status["forecast"].is_null(), "{status:#}");
        let time_left = status["inodes_full_in_seconds"].as_f64();
        assert!(time_left.is_none_or(|seconds| seconds == 0.0), "{status:#}");
    });
}

fn nobody_is_blamed_for_a_disk_that_was_full_before_the_daemon_started(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, 92 * MIB);
    let backup = volume.path().join("backups/monday.tar");
    fs::create_dir(backup.parent().unwrap()).unwrap();
    fs::rename(volume.path().join("filler"), &backup).unwrap();
    let server = Server::with(sandbox, &volume, 51 * MIB, |builder| builder);

    server.run("web.service", "yes 'GET / 200' | head -c 3M >> web.log");
    server.wait_for_growth("web.service", "grown_bytes", 2 * MIB);
    keep_checking(|| {
        let status = server.status();
        assert_ne!(status["state"], "NORMAL");
        assert!(status["culprit"].is_null(), "{status:#}");
        assert!(status["blame"].is_string(), "{status:#}");
        let incident = server.incident();
        assert!(incident["culprit"].is_null(), "{incident:#}");
    });

    let backups = eventually_some("awc space shows the backups", || {
        let space = server.space();
        let mut directories = items(&space["directories"]).iter();
        let found =
            directories.find(|row| row["path"] == backup.parent().unwrap().to_str().unwrap());
        found.cloned()
    });
    let error = number(&backups["bytes"]) - backup.metadata().unwrap().len() as f64;
    assert!(error.abs() < MIB as f64, "{backups}");
}
