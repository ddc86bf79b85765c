//! The time from the write that crosses a threshold until `status` shows the new level.
//!
//! The clock starts before that write. The writer then stops, so no later write can wake the daemon.
//! Every second crossing follows a pause, so that it happens while the daemon is asleep.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::{
        fs::{FileExt, OpenOptionsExt},
        net::UnixStream,
    },
    thread,
    time::{Duration, Instant},
};

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use nix::fcntl::{FallocateFlags, OFlag, fallocate};
use serde_json::Value;

use crate::{percentile, row};

const WALKS: usize = 60;
const CHUNK: usize = 64 * 1024;

#[repr(align(4096))]
struct Aligned([u8; CHUNK]);

pub(crate) fn measure(sandbox: &Sandbox) {
    let volume = Volume::new(sandbox, Fs::Ext4, 256 * MIB);
    let daemon = Daemon::start(
        sandbox,
        &format!(
            "pressure.volumes = [{:?}]\npressure.relax_after = \"0s\"",
            volume.path()
        ),
    );
    let status = || {
        let mut socket = UnixStream::connect(daemon.socket()).unwrap();
        socket
            .write_all(b"GET /v1/status HTTP/1.1\r\nhost: awc\r\nconnection: close\r\n\r\n")
            .unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).unwrap();
        let status: Value =
            serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap();
        let mut volumes = status["volumes"].as_array().unwrap().iter();
        volumes
            .find(|found| found["path"] == volume.path().to_str().unwrap())
            .unwrap()
            .clone()
    };
    let thresholds: Vec<u64> = serde_json::from_value(status()["thresholds_bytes"].take()).unwrap();
    volume.fill_to(thresholds[0] + 16 * MIB);

    let (path, chunk) = (volume.path().join("file"), Box::new(Aligned([1; CHUNK])));
    let mut millis = Vec::new();
    for walk in 0..WALKS {
        let flags = if walk % 3 == 1 {
            OFlag::O_DIRECT
        } else {
            OFlag::empty()
        };
        let file = File::options()
            .write(true)
            .create_new(true)
            .custom_flags(flags.bits())
            .open(&path)
            .unwrap();
        let mut length = 0;
        let mut grow = || {
            match walk % 3 {
                2 => fallocate(
                    &file,
                    FallocateFlags::empty(),
                    length,
                    CHUNK.try_into().unwrap(),
                )
                .unwrap(),
                _ => file.write_all_at(&chunk.0, length.cast_unsigned()).unwrap(),
            }
            length += i64::try_from(CHUNK).unwrap();
        };
        for &threshold in &thresholds {
            let before = status()["state"].take();
            while volume.free_bytes() > threshold + 2 * CHUNK as u64 {
                grow();
            }
            if millis.len() % 2 == 0 {
                thread::sleep(Duration::from_millis(300));
            }
            let mut started = Instant::now();
            while volume.free_bytes() > threshold {
                started = Instant::now();
                grow();
            }
            while status()["state"] == before {
                thread::sleep(Duration::from_micros(500));
            }
            millis.push(started.elapsed().as_secs_f64() * 1e3);
        }
        drop(file);
        fs::remove_file(&path).unwrap();
        volume.sync();
        eventually("the level falls", || status()["state"] == "NORMAL");
    }
    let [median, p99, worst] = [50, 99, 100].map(|percent| percentile(&millis, percent));
    let figures = format!(
        "p99 {p99:.1} ms (median {median:.1}, worst {worst:.1}, {} crossings)",
        millis.len()
    );
    row(
        "threshold crossed to level changed",
        &figures,
        "under 50 ms",
        p99 < 50.0,
    );
}
