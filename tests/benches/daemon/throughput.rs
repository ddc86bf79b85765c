//! Measures how much the daemon's probes slow a writer. The device is in memory, so no disk hides their
//! cost.

use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, run, tool};
use serde_json::Value;

use crate::{percentile, row};

const PAIRS: usize = 9;

pub(crate) fn measure(sandbox: &Sandbox) {
    let volume = Volume::new(sandbox, Fs::Ext4, 512 * MIB);
    let file = volume.path().join("file");
    run(&mut sandbox.workload("buffered", &file, 128 * MIB));
    volume.sync();
    let cgroup = sandbox.cgroup("fio.service");
    let writes_a_second = || {
        let report = cgroup.run(
            tool("fio")
                .args(["--name=bench", "--rw=randwrite", "--direct=1", "--bs=4k"])
                .args([
                    "--ioengine=libaio",
                    "--iodepth=32",
                    "--time_based",
                    "--runtime=2",
                ])
                .args(["--output-format=json", "--filename"])
                .arg(&file),
        );
        let report: Value = serde_json::from_str(&report).unwrap();
        report["jobs"][0]["write"]["iops"].as_f64().unwrap()
    };
    let pairs = [(); PAIRS].map(|()| {
        let off = writes_a_second();
        let _daemon = Daemon::builder().watch(&[&volume]).start(sandbox);
        (writes_a_second() / off, off)
    });
    let [least, median, most] = [0, 50, 100].map(|at| percentile(&pairs.map(|pair| pair.0), at));
    let off = percentile(&pairs.map(|pair| pair.1), 50);
    let figures = format!("{median:.3}x ({least:.2} to {most:.2}) of {off:.0} a second");
    row(
        "4 KiB random writes, daemon on",
        &figures,
        "at least 0.98x",
        median >= 0.98,
    );
}
