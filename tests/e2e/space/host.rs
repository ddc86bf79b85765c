//! Awkward trees, kept walks, hung volumes and bad requests.

use super::{assert_as_du, entry, mebibytes, sh, space, space_with, volume, watching};
use crate::support::{items, mentions};
use awc_tests::{Connection, Daemon, Fs, MIB, Sandbox, SlowMount, Volume, eventually, run};
use rustix::fs::{Mode, OFlags, mkdirat, openat};
use serde_json::json;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::{ffi::OsStrExt, fs::OpenOptionsExt};
use std::time::Duration;

#[test]
fn a_tree_thousands_deep_and_hostile_names_are_counted_and_shown_as_text() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume(&sandbox, Fs::Xfs);
    let hostile = (volume.path()).join(OsStr::from_bytes(b"a\x1b[2J\n+&path=%41\xff"));
    fs::create_dir(&hostile).unwrap();
    fs::write(hostile.join("file"), vec![0; 4 << 20]).unwrap();
    // Each level has a sibling on either side, so a walk cannot be done with a level as it descends.
    let mut level: OwnedFd = File::open(volume.path()).unwrap().into();
    for _ in 0..3000 {
        for name in ["before", "deep", "later"] {
            mkdirat(&level, name, Mode::RWXU).unwrap();
        }
        level = openat(&level, "deep", OFlags::CLOEXEC, Mode::empty()).unwrap();
    }
    let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
    let bottom = openat(level, "bottom", flags, Mode::RUSR).unwrap();
    File::from(bottom).write_all(&vec![0; 8 << 20]).unwrap();
    volume.sync();

    let daemon = watching(&sandbox, &[&volume]);
    let found = space(&daemon, volume.path());
    assert_eq!(found["walk"]["complete"], true, "{}", found["notes"]);
    assert_as_du(&found, volume.path());
    assert_as_du(&space(&daemon, &hostile), &hostile);
    let far_down = volume.path().join("deep/".repeat(99) + "deep");
    assert_as_du(&space(&daemon, &far_down), &far_down);
    let text = run(&mut daemon.client(&["space", volume.name()]));
    assert!(
        text.contains(r"a\u{1b}[2J\n+") && !text.contains('\x1b'),
        "{text}"
    );
}

#[test]
fn a_kept_walk_says_what_has_changed_and_never_calls_that_unexplained() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::builder(Fs::Ext4, 256 * MIB).mkfs_options(&["-N30000"]);
    let volume = volume.mount(&sandbox);
    let (root, daemon) = (volume.path(), watching(&sandbox, &[&volume]));
    run(&mut sh(
        root,
        "mkdir many; cd many; seq 21000 | xargs mkdir; mkdir 7/sub; head -c 64K /dev/zero > 7/sub/f",
    ));
    let first = space(&daemon, root);
    assert_as_du(&first, &root.join("many"));
    let unchanged = space_with(&daemon, root, &[]);
    assert_eq!(
        unchanged["walk"]["duration_seconds"],
        first["walk"]["duration_seconds"]
    );
    assert_eq!(unchanged["walking"], false);
    // The walk of the whole volume keeps none of so many small directories.
    assert_as_du(&space(&daemon, &root.join("many/9")), &root.join("many/9"));

    run(&mut sh(root, "mkdir new; head -c 32M /dev/zero > new/file"));
    let stale = space_with(&daemon, root, &[]);
    assert_eq!(mebibytes(&stale["walk"]["changed_bytes"]), 32, "{stale:#}");
    assert_eq!(stale["unexplained_bytes"], first["unexplained_bytes"]);
    eventually("the walk in the background finds the new directory", || {
        mentions(&space_with(&daemon, root, &[])["directories"], "/new")
    });
    eventually("the volume can be unmounted", || {
        nix::mount::umount(root).is_ok()
    });
    let open_alone = || {
        File::options()
            .read(true)
            .custom_flags(nix::libc::O_EXCL)
            .open(volume.device().path())
    };
    eventually("nothing keeps the filesystem alive", || {
        open_alone().is_ok()
    });
}

#[test]
fn a_hung_volume_is_reported_as_such_beside_the_others() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (healthy, lost) = (volume(&sandbox, Fs::Ext4), SlowMount::new(&sandbox));
    let hung = Volume::builder(Fs::Ext4, 64 * MIB).slow().mount(&sandbox);
    // Mounting the volume again empties its caches, so that a walk has to read the device.
    let (point, device) = (hung.name(), hung.device().path());
    let script = format!("mkdir -p {point}/cold/deeper; umount {point}; mount {device:?} {point}");
    run(&mut sh(sandbox.path(), &script));
    let paths = json!([healthy.path(), hung.path(), lost.path()]);
    let daemon = Daemon::start(&sandbox, &format!("pressure.volumes = {paths}"));
    hung.hang();
    lost.set_hung(true);

    let all = daemon.awc(&["space"]);
    lost.set_hung(false);
    hung.set_delay(Duration::ZERO);
    let of = |path| entry(&all, "volumes", path);
    assert_eq!(of(healthy.path())["walk"]["complete"], true, "{all:#}");
    assert!(
        mentions(&of(lost.path())["notes"], "does not answer"),
        "{all:#}"
    );
    let waiting = of(hung.path());
    assert!(
        waiting["walking"] == true && waiting["unexplained_bytes"].is_null(),
        "{all:#}"
    );
    assert!(items(&waiting["directories"]).is_empty());
    assert_as_du(&space(&daemon, hung.path()), hung.path());
}

#[test]
fn a_path_or_a_period_that_cannot_be_answered_is_refused_with_the_reason() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = watching(&sandbox, &[]);
    for (argument, words) in [
        (
            "/proc/sys",
            "/proc/sys is on no watched volume (it is on proc at /proc",
        ),
        ("/no/such", "cannot find /no/such"),
        ("--since=0s", "at least 1 second"),
    ] {
        let output = daemon.client(&["space", argument]).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(words),
            "{message}"
        );
    }
    for query in ["path=relative", "path=/a/../b", "fresh=maybe"] {
        let reply = Connection::open(&daemon, 0).get(&format!("/v1/space?{query}"));
        assert_eq!(reply.status, 422, "{reply:?}");
    }
    let forever = format!("/v1/space?since_seconds={0}&wait_ms={0}", u64::MAX);
    assert_eq!(Connection::open(&daemon, 0).get(&forever).status, 200);
}
