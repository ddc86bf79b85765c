//! What the walk counts, and which directories it lists.

use super::{FILESYSTEMS, assert_as_du, entry, mebibytes, sh, space, volume, watching};
use crate::support::{column, items, mentions};
use awc_tests::{Daemon, Fs, MIB, Sandbox, SlowMount, Volume, run};
use std::fs;
use std::os::unix::fs::MetadataExt;

const TREE: &str = "
    mkdir -p var/lib/db/wal spool/mail links/a links/b
    head -c 24M /dev/zero > var/lib/db/wal/segment
    (cd spool/mail; seq 700 | xargs touch)
    head -c 8M /dev/zero > links/a/file; ln links/a/file links/b/file; ln links/a/file links/a/again
    truncate -s 10G links/sparse; ln -s /usr links/symlink; mkfifo links/fifo";

#[test]
fn bytes_and_inodes_are_those_of_du_and_lead_to_the_place() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volumes = FILESYSTEMS.map(|fs| volume(&sandbox, fs));
    for volume in &volumes {
        run(&mut sh(volume.path(), TREE));
        volume.sync();
    }
    let daemon = watching(&sandbox, &volumes.each_ref());
    let all = daemon.awc(&["space", "--fresh"]);
    for volume in &volumes {
        let (found, root) = (entry(&all, "volumes", volume.path()), volume.path());
        for place in [root, &root.join("var/lib/db/wal"), &root.join("spool/mail")] {
            assert_as_du(found, place);
        }
        let paths = column(items(&found["directories"]), "path");
        assert!(
            !paths.iter().any(|path| path.ends_with("/var/lib")),
            "{paths:?}"
        );
        assert_eq!(mebibytes(&found["walk"]["bytes"]), 32, "{found:#}");
        let df = run(&mut sh(root, "df -B1 --output=used . | tail -1"));
        assert_eq!(found["used_bytes"].to_string(), df.trim());
        let [used, walked] =
            [&found["used_bytes"], &found["walk"]["bytes"]].map(|n| n.as_u64().unwrap());
        assert_eq!(found["unexplained_bytes"], used - walked, "{found:#}");

        let relative = run(daemon
            .client(&["space", "db"])
            .current_dir(root.join("var/lib")));
        assert!(
            relative.contains(&format!("{}/var/lib/db/wal\n", volume.name())),
            "{relative}"
        );
        assert!(
            relative.contains("24.0 MiB") && !relative.contains("spool"),
            "{relative}"
        );
    }
}

#[test]
fn a_volume_with_no_byte_free_is_walked_and_left_unchanged() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::builder(Fs::Ext4, 64 * MIB).mkfs_options(&["-m20"]);
    let volume = volume.mount(&sandbox);
    let builder = Daemon::builder().state_dir(volume.path().join("awc"));
    let daemon = builder.watch(&[&volume]).start(&sandbox);
    let empty = space(&daemon, volume.path());
    assert!(
        mebibytes(&empty["used_bytes"]) < 6,
        "root's reserve is not used: {empty:#}"
    );

    let logs = volume.path().join("logs");
    run(&mut sh(
        volume.path(),
        "mkdir logs; cat /dev/zero > logs/all || touch -a -d @1000 logs",
    ));
    let full = space(&daemon, volume.path());
    assert_eq!(full["free_bytes"], 0);
    assert_eq!(fs::metadata(&logs).unwrap().atime(), 1000);
    assert!(mebibytes(&entry(&full, "directories", &logs)["bytes"]) > 40);
    assert!(mebibytes(&full["unexplained_bytes"]) < 2, "{full:#}");
}

#[test]
fn btrfs_subvolumes_belong_to_the_volume_however_they_are_mounted() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = volume(&sandbox, Fs::Btrfs);
    // The linked files of the two subvolumes have the same inode number.
    let script = "PATH=$PATH:/usr/sbin:/sbin; for name in one two; do btrfs subvolume create $name
        head -c 8M /dev/zero > $name/file; ln $name/file $name/link; done";
    run(&mut sh(volume.path(), script));
    volume.sync();
    let daemon = watching(&sandbox, &[&volume]);
    let found = space(&daemon, volume.path());
    assert_as_du(&found, &volume.path().join("two"));
    assert_eq!(mebibytes(&found["walk"]["bytes"]), 16, "{found:#}");
    drop(daemon);

    let (other, root) = (sandbox.new_dir("two"), volume.name());
    let script = format!("mount --bind {root}/two {other:?}; mount --bind {root}/one {root}");
    run(&mut sh(sandbox.path(), &script));
    let daemon = watching(&sandbox, &[&volume]);
    let all = daemon.awc(&["space", "--fresh"]);
    let found = items(&all["volumes"])
        .iter()
        .find(|one| one["filesystem"] == "btrfs");
    assert_as_du(found.unwrap(), volume.path());
    assert_as_du(found.unwrap(), &other);
    assert!(mentions(&all, "root is not mounted"), "{all:#}");
    run(&mut sh(
        sandbox.path(),
        &format!("umount -l {other:?} {root}"),
    ));
}

#[test]
fn other_mounts_are_not_entered_and_what_they_cover_is_found() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (volume, fuse) = (volume(&sandbox, Fs::Ext4), SlowMount::new(&sandbox));
    let script = format!(
        "mkdir covered data again; head -c 8M /dev/zero | tee data/file > covered/file
        mount -t tmpfs none covered; head -c 30M /dev/zero > covered/other
        touch single fuse; mount --bind covered/other single
        mount --bind data again; mount --bind {:?} fuse",
        fuse.path()
    );
    run(&mut sh(volume.path(), &script));
    let daemon = watching(&sandbox, &[&volume]);
    fuse.set_hung(true);
    let found = space(&daemon, volume.path());
    assert_eq!(mebibytes(&found["walk"]["bytes"]), 16, "{found:#}");
    for (name, is_hidden) in [("covered", true), ("data", false)] {
        let directory = entry(&found, "directories", volume.path().join(name));
        assert_eq!(directory["hidden"], is_hidden, "{directory}");
    }
    let again = volume.path().join("again");
    assert_as_du(&space(&daemon, &again), &again);

    // An unbindable mount cannot be copied, so the walk has to stop at each mount point itself.
    run(&mut sh(volume.path(), "mount --make-unbindable ."));
    let found = space(&daemon, volume.path());
    assert_eq!(mebibytes(&found["walk"]["bytes"]), 8, "{found:#}");
    assert_eq!(mebibytes(&found["unexplained_bytes"]), 8, "{found:#}");
    fuse.set_hung(false);
    run(&mut sh(
        volume.path(),
        "umount -l single covered again fuse",
    ));
}
