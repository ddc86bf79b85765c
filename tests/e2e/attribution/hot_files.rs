//! Tests that the files which a tenant writes most are listed by path, even after they are deleted.

use crate::support::{items, number};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

#[test]
fn hot_files_are_listed_largest_first_with_direct_and_deleted_ones() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volumes = [Fs::Ext4, Fs::Xfs].map(|fs| Volume::new(&sandbox, fs, 320 * MIB));
    let tenants = ["ext4", "xfs"].map(|name| (name, sandbox.cgroup(name)));
    let mut daemon = Daemon::builder().watch(&volumes.each_ref());
    for (name, cgroup) in &tenants {
        daemon = daemon.tenant(name, cgroup);
    }
    let daemon = daemon.start(&sandbox);

    for (volume, (name, cgroup)) in volumes.iter().zip(&tenants) {
        let directory = volume.path().join("var/log");
        fs::create_dir_all(&directory).unwrap();
        let written = [
            ("unlink-and-hold", 16),
            ("direct", 12),
            ("buffered", 8),
            ("mmap", 4),
        ];
        let write = |(method, mib)| sandbox.workload(method, directory.join(method), mib * MIB);
        for &file in &written[1..] {
            cgroup.run(&mut write(file));
        }
        let mut holder = cgroup.spawn(write(written[0]).stdout(Stdio::piped()));
        assert_eq!(holder.first_line(), "holding");

        let listed = daemon.tenant(name)["hot_files"].take();
        assert_eq!(items(&listed).len(), written.len(), "{listed:#}");
        assert_eq!(listed[0]["pid"], holder.id());
        for (file, (method, mib)) in items(&listed).iter().zip(written) {
            let path = directory.join(method);
            assert_eq!(file["path"], path.to_str().unwrap(), "{listed:#}");
            assert_eq!(file["deleted"], !path.exists(), "{file}");
            if let Ok(metadata) = path.metadata() {
                assert_eq!(file["inode"], metadata.ino());
            }
            let error = number(&file["bytes"]) - (mib * MIB) as f64;
            assert!(error.abs() < MIB as f64, "{file}");
        }
    }
}
