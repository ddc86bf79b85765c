//! Volumes that really fill: loop filesystems, each in a mount namespace that ends with its thread.

#![cfg(target_os = "linux")]

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
    process::Command,
    thread,
};

use assert_matches::assert_matches;
use awc_sqlite_guard::{Database, Error, Migrations, Phase};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

use crate::{LONG_MS, Site, insert, policy, rows, with_table};

const ACCEPTANCE: &str = env!("CARGO_BIN_EXE_awc-sqlite-guard-acceptance");

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn on_own_volume(mib: u64, test: impl FnOnce(&Path) + Send) {
    let name = thread::current().name().unwrap().to_owned();
    let site = Site::new();
    let isolated = || {
        if let Err(error) = unshare(CloneFlags::CLONE_NEWNS) {
            let may_skip = std::env::var_os("CI").is_none();
            assert!(may_skip, "CI must run this test as root: {error}");
            // Not `eprintln`, which the harness hides when a test passes.
            return writeln!(std::io::stderr(), "skipped: {name} needs root ({error})").unwrap();
        }
        let flags = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(None::<&str>, "/", None::<&str>, flags, None::<&str>).unwrap();
        let (image, dir) = (site.join("image"), site.join("data"));
        File::create(&image).unwrap().set_len(mib << 20).unwrap();
        // No blocks are kept for root, so that full means the same as for anyone else.
        let options = ["-q", "-m0", "-b4096", "-N128"];
        succeed(Command::new("mkfs.ext4").args(options).arg(&image));
        succeed(Command::new("mount").arg("-oloop").args([&image, &dir]));
        test(&dir);
    };
    thread::scope(|scope| scope.spawn(isolated).join().unwrap());
}

fn use_up_bytes(dir: &Path) {
    let mut file = File::create(dir.join("filler")).unwrap();
    // Syncing gives back what the filesystem had set aside for the delayed writes.
    for _ in 0..3 {
        let error = std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
        file.sync_all().unwrap();
    }
}

fn use_up_inodes(dir: &Path) {
    let error = (0..1000).find_map(|n| File::create(dir.join(n.to_string())).err());
    assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
}

/// Runs `test` once short of bytes and once of inodes. It is given a way to exhaust and to free them.
fn on_each_shortage(test: impl Fn(&Path, &dyn Fn(), &dyn Fn()) + Sync) {
    for exhaust in [use_up_bytes, use_up_inodes] {
        on_own_volume(32, |dir| {
            let junk = dir.join("junk");
            fs::create_dir(&junk).unwrap();
            let free = || {
                fs::remove_dir_all(&junk).unwrap();
                // Blocks come back when the journal commits, after the file's last descriptor closes,
                // and another test's child may hold a copy of that until it execs.
                let freed = (0..1000).any(|_| {
                    nix::unistd::syncfs(File::open(dir).unwrap()).unwrap();
                    thread::sleep(std::time::Duration::from_millis(10));
                    nix::sys::statvfs::statvfs(dir).unwrap().blocks_available() > 1000
                });
                assert!(freed);
            };
            test(dir, &|| exhaust(&junk), &free);
        });
    }
}

#[test]
fn a_pinned_log_is_refused_before_sqlite_full_and_recovers() {
    on_own_volume(128, |dir| {
        assert!(succeed(Command::new(ACCEPTANCE).arg(dir)).contains("passed"))
    });
}

#[test]
fn acceptance_exits_77_without_isolation() {
    let exit = |command: &mut Command| command.output().unwrap().status.code();
    assert_eq!(exit(&mut Command::new(ACCEPTANCE)), Some(77));
    on_own_volume(32, |too_small| {
        assert_eq!(exit(Command::new(ACCEPTANCE).arg(too_small)), Some(77))
    });
    on_own_volume(128, |dir| {
        let as_home = exit(Command::new(ACCEPTANCE).arg(dir).env("HOME", dir));
        assert_eq!(as_home, Some(77));
        let as_working_dir = exit(Command::new(ACCEPTANCE).arg(dir).current_dir(dir));
        assert_eq!(as_working_dir, Some(77));
    });
}

#[test]
fn creating_a_database_fails_cleanly_and_can_be_retried() {
    on_each_shortage(|dir, exhaust, free| {
        let elsewhere = Site::new();
        exhaust();
        for locks in [dir.join("locks"), elsewhere.join("locks")] {
            for reserve in [1 << 20, 0] {
                let error =
                    Database::open(dir.join("db"), &policy(locks.clone(), reserve, LONG_MS))
                        .unwrap_err();
                assert!(error.is_out_of_space(), "{error:?}");
            }
        }
        free();
        let policy = policy(dir.join("locks"), 1 << 20, LONG_MS);
        let db = with_table(Database::open(dir.join("db"), &policy));
        let mode_is_wal =
            crate::number(&db, "SELECT journal_mode = 'wal' FROM pragma_journal_mode");
        assert_eq!(mode_is_wal, 1);
    });
}

#[test]
fn an_existing_database_opens_reads_and_recovers() {
    on_each_shortage(|dir, exhaust, free| {
        let migrations = Migrations::new().sql("t", "CREATE TABLE t (x); INSERT INTO t VALUES (1)");
        let open = |locks| {
            Database::open(dir.join("db"), &policy(dir.join(locks), 1 << 20, LONG_MS)).unwrap()
        };
        open("locks").migrate(&migrations).unwrap();
        exhaust();
        let db = open("new-locks");
        assert_eq!((db.migrate(&migrations).unwrap(), rows(&db)), (1, 1));
        assert!(db.write(insert).unwrap_err().is_out_of_space());
        free();
        db.write(insert).unwrap();
    });
}

#[test]
fn a_database_without_its_log_files_names_the_shortage() {
    on_each_shortage(|dir, exhaust, free| {
        let plain = awc_sqlite_guard::rusqlite::Connection::open(dir.join("db")).unwrap();
        let script = "PRAGMA journal_mode = WAL; CREATE TABLE t (x)";
        plain.execute_batch(script).unwrap();
        drop(plain);
        exhaust();
        let open = || Database::open(dir.join("db"), &policy(dir.join("locks"), 0, LONG_MS));
        assert_matches!(open(), Err(Error::VolumeExhausted { .. }));
        free();
        assert_eq!(rows(&open().unwrap()), 0);
    });
}

#[test]
fn one_admitted_transaction_can_still_fill_the_volume() {
    on_own_volume(32, |dir| {
        let policy = policy(dir.join("locks"), 1 << 20, LONG_MS);
        let db = with_table(Database::open(dir.join("db"), &policy));
        let outcome = db.write(|tx| tx.execute("INSERT INTO t VALUES (zeroblob(40000000))", []));
        assert_matches!(
            outcome,
            Err(Error::Full {
                primary_code: 13,
                ..
            })
        );
        assert_eq!(rows(&db), 0);
        // What the transaction spilled into the log must not keep the volume full.
        db.write(insert).unwrap();
    });
}

#[test]
fn a_volume_mounted_over_the_directory_is_refused() {
    on_own_volume(32, |dir| {
        let elsewhere = Site::new();
        let policy = elsewhere.policy(0, LONG_MS);
        let db = with_table(Database::open(dir.join("db"), &policy));
        let tmpfs = Some("tmpfs");
        mount(tmpfs, dir, tmpfs, MsFlags::empty(), Some("size=1m")).unwrap();
        assert_eq!(db.write(insert).unwrap_err().phase(), Some(Phase::Identity));
    });
}

#[test]
fn each_volume_has_its_own_lease() {
    on_own_volume(32, |dir| {
        let elsewhere = Site::new();
        let policy = elsewhere.policy(0, LONG_MS);
        let _lease = policy.lease(elsewhere.join("data")).unwrap();
        let db = with_table(Database::open(dir.join("db"), &policy));
        assert_eq!(db.write(insert).unwrap(), 1);
    });
}
