//! Tests that each tenant's net growth is what it added to the volume less what it gave back,
//! whichever way it wrote, on each filesystem.

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually, on_each_filesystem, run};
use std::process::Command;

/// Directories, extent trees and the inodes themselves take a little space too.
const TOLERANCE: f64 = 0.25;

/// Each tenant has a directory of its own, which holds the 8 MiB file `old` before the daemon starts.
/// The figures are the MiB and the inodes by which the tenant's script grows the volume.
const SCRIPTS: &[(&str, &str, i32, i32)] = &[
    ("buffered", "$dd of=new count=6", 6, 1),
    ("synced", "$dd of=new count=6 conv=fsync", 6, 1),
    ("direct", "$dd of=new count=6 oflag=direct", 6, 1),
    (
        "appends",
        "for n in 1 2 3; do $dd count=1 >> old; sync old; done",
        3,
        0,
    ),
    (
        "appends-directly",
        "$dd of=old count=3 seek=8 oflag=direct",
        3,
        0,
    ),
    (
        "rewrites",
        "for n in 1 2 3; do $dd of=old count=8 conv=notrunc,fsync; done",
        0,
        0,
    ),
    (
        "rewrites-directly",
        "$dd of=old count=8 conv=notrunc oflag=direct",
        0,
        0,
    ),
    (
        "sparse",
        "truncate -s 1G new; $dd of=new count=2 seek=99 conv=notrunc",
        2,
        1,
    ),
    (
        "fallocates",
        "fallocate -l 6M new; $dd of=new count=6 conv=notrunc,fsync",
        6,
        1,
    ),
    (
        "fallocates-past-the-end",
        "fallocate -n -o 8M -l 5M old",
        5,
        0,
    ),
    (
        "temporary",
        "for n in 1 2 3; do $dd of=new count=6; rm new; done",
        0,
        0,
    ),
    (
        "temporary-synced",
        "$dd of=new count=6 conv=fsync; rm new",
        0,
        0,
    ),
    ("replaces", "$dd of=new count=6; mv new old", -2, 0),
    ("deletes", "rm old", -8, -1),
    ("truncates", "truncate -s 3M old", -5, 0),
    ("truncates-dirty", "$dd of=new count=6; : > new", 0, 1),
    ("punches", "fallocate -p -o 1M -l 4M old", -4, 0),
    ("links", "ln old new; rm old", 0, 0),
    (
        "small-files",
        "for n in $(seq 20); do echo > $n; done; rm 1?; mkdir a b; rmdir b",
        0,
        11,
    ),
];

fn growth_is_net(sandbox: &Sandbox, fs: Fs) {
    let volume = Volume::new(sandbox, fs, 512 * MIB);
    let shell = |directory: &str, script: &str| {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(volume.path().join(directory));
        shell.env("dd", "dd if=/dev/zero bs=1M status=none");
        shell
    };
    let others = ["clones", "holds-open", "grows", "cleans-up"];
    let names = SCRIPTS.iter().map(|(name, ..)| *name).chain(others);
    let cgroups = std::collections::HashMap::<_, _>::from_iter(
        names.map(|name| (name, sandbox.cgroup(name))),
    );
    let mut builder = Daemon::builder().watch(&[&volume]);
    for (name, cgroup) in &cgroups {
        run(&mut shell(
            "",
            &format!("mkdir {name}; $dd of={name}/old count=8"),
        ));
        builder = builder.tenant(name, cgroup);
    }
    volume.sync();
    let daemon = builder.start(sandbox);
    let expect = |tenant: &str, mebibytes: i32, inodes: i32| {
        let mut found = (0.0, 0.0);
        eventually(
            &format!("{tenant} grew {mebibytes} MiB and {inodes} inodes"),
            || {
                let (scrape, labels) = (
                    daemon.scrape(),
                    [("tenant", tenant), ("volume", volume.name())],
                );
                let bytes = scrape.sum("awc_tenant_grown_bytes", &labels) / MIB as f64;
                let latest = (bytes, scrape.sum("awc_tenant_grown_inodes", &labels));
                if std::mem::replace(&mut found, latest) != latest {
                    eprintln!("{tenant}: {latest:?}");
                }
                (bytes - f64::from(mebibytes)).abs() < TOLERANCE && latest.1 == f64::from(inodes)
            },
        );
    };
    for (name, script, ..) in SCRIPTS {
        cgroups[name].run(&mut shell(name, script));
    }
    for &(name, _, mebibytes, inodes) in SCRIPTS {
        expect(name, mebibytes, inodes);
    }
    volume.sync();
    for &(name, _, mebibytes, inodes) in SCRIPTS {
        expect(name, mebibytes, inodes);
    }

    // A deletion is given back to the tenant that grew the file, and only once the file is closed.
    cgroups["grows"].run(&mut shell("grows", "$dd of=new count=6"));
    let holder =
        cgroups["holds-open"].spawn(&mut shell("grows", "exec 3< new; rm new; exec sleep 600"));
    eventually("the file is deleted", || {
        !volume.path().join("grows/new").exists()
    });
    expect("grows", 6, 1);
    drop(holder);
    expect("grows", 0, 0);
    cgroups["grows"].run(&mut shell("grows", "$dd of=new count=6"));
    cgroups["cleans-up"].run(&mut shell("grows", "truncate -s 2M new"));
    expect("grows", 2, 1);
    expect("holds-open", 0, 0);
    expect("cleans-up", 0, 0);

    if fs != Fs::Ext4 {
        cgroups["clones"].run(&mut shell("clones", "cp --reflink=always old new"));
        expect("clones", 0, 1);
        cgroups["clones"].run(&mut shell(
            "clones",
            "$dd of=new count=3 conv=notrunc,fsync",
        ));
        expect("clones", 3, 1);
        cgroups["clones"].run(&mut shell("clones", "rm new"));
        expect("clones", 0, 0);
        let archive = "$dd of=new count=5; cp --reflink=always new kept; rm new";
        cgroups["clones"].run(&mut shell("clones", archive));
        expect("clones", 5, 1);
        cgroups["clones"].run(&mut shell("clones", "rm kept"));
        expect("clones", 0, 0);
    }
}

on_each_filesystem!(growth_is_net);
