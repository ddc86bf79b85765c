//! The processor time and memory of a daemon that watches an idle volume.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume};

use crate::row;

pub(crate) fn measure(sandbox: &Sandbox) {
    let volume = Volume::new(sandbox, Fs::Ext4, 256 * MIB);
    let daemon = Daemon::builder()
        .state_dir(volume.path().join("state"))
        .start(sandbox);
    daemon.scrape();
    thread::sleep(Duration::from_secs(2));

    let (started, before) = (Instant::now(), daemon.processor_time());
    thread::sleep(Duration::from_secs(30));
    let percent = 100.0 * (daemon.processor_time() - before).div_duration_f64(started.elapsed());
    row(
        "idle processor time",
        &format!("{percent:.3}% of a core"),
        "under 0.2%",
        percent < 0.2,
    );

    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let mib = |key: &str| {
        let line = status.lines().find(|line| line.starts_with(key)).unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    };
    let (resident, peak) = (mib("VmRSS"), mib("VmHWM"));
    let maps = crate::kernel_time::fdinfo_sum(daemon.id(), "map_id", "memlock") as f64 / MIB as f64;
    let figures =
        format!("{resident:.1} MiB (peak at start {peak:.0} MiB, kernel maps {maps:.0} MiB)");
    row(
        "idle resident memory",
        &figures,
        "under 40 MiB",
        resident < 40.0,
    );
}
