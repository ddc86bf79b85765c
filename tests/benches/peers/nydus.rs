//! Nydus as its manual sets it up: a zstd image in the bucket, `nydusd` with a cache, and an overlay.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
    thread,
    time::Duration,
};

use awc_tests::{Process, S3, run, tool};
use nix::mount::{MntFlags, umount2};
use serde_json::json;

use crate::{Bench, Network, overlay::Overlay};

/// Builds the image and uploads it. Returns the image's size in bytes.
pub(crate) fn import(bench: &Bench, network: &Network) -> u64 {
    let dir = bench.new_dir();
    run(tool("nydus-image")
        .args([
            "create",
            "--compressor=zstd",
            "--bootstrap=bootstrap",
            "--blob-dir=.",
        ])
        .arg(&bench.tree)
        .current_dir(&dir));
    let mut bytes = 0;
    for file in fs::read_dir(&dir).unwrap().map(Result::unwrap) {
        let key = format!("nydus/{}", file.file_name().display());
        run(S3::curl(network.endpoint, &key).arg("-T").arg(file.path()));
        bytes += file.metadata().unwrap().len();
    }
    fs::remove_dir_all(dir).unwrap();
    bytes
}

pub(crate) struct Mount {
    overlay: Option<Overlay>,
    dir: PathBuf,
    _daemon: Process,
}

impl Mount {
    /// Mounts that are given the same `cache` share it.
    pub(crate) fn new(bench: &Bench, network: &Network, cache: &Path) -> Self {
        let (dir, bootstrap) = (bench.new_dir(), cache.join("bootstrap"));
        if !bootstrap.exists() {
            run(S3::curl(network.endpoint, "nydus/bootstrap")
                .arg("-o")
                .arg(&bootstrap));
        }
        let (id, secret) = S3::KEY;
        let config = json!({
            "device": {
                "backend": {"type": "s3", "config": {
                    "scheme": "http", "endpoint": network.endpoint.to_string(), "region": "us-east-1",
                    "bucket_name": S3::BUCKET, "object_prefix": "nydus/",
                    "access_key_id": id, "access_key_secret": secret,
                }},
                "cache": {"type": "blobcache", "config": {"work_dir": cache}},
            },
            "mode": "direct",
            "enable_xattr": true,
            // Fetching the whole image in the background only pays where requests are slow.
            "fs_prefetch": {"enable": network.is_delayed, "prefetch_all": true},
        });
        fs::write(dir.join("config"), config.to_string()).unwrap();
        let lower = dir.join("lower");
        fs::create_dir(&lower).unwrap();
        let device = || lower.metadata().unwrap().dev();
        let before = device();
        let mut daemon = Process::spawn(
            tool("nydusd")
                .args([
                    "--config=config",
                    "--rlimit-nofile=0",
                    "--log-level=error",
                    "--mountpoint",
                ])
                .arg(&lower)
                .arg("--bootstrap")
                .arg(bootstrap)
                .current_dir(&dir)
                .stdout(Stdio::null()),
        );
        while device() == before {
            assert_eq!(daemon.exited(), None, "nydusd did not start");
            thread::sleep(Duration::from_millis(1));
        }
        Self {
            overlay: Some(Overlay::new(&lower, &dir)),
            dir,
            _daemon: daemon,
        }
    }

    pub(crate) fn path(&self) -> &Path {
        self.overlay.as_ref().unwrap().path()
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        self.overlay = None;
        umount2(&self.dir.join("lower"), MntFlags::MNT_DETACH).ok();
    }
}
