//! Time spent in eBPF programs, from the kernel's own run-time statistics.
//!
//! The daemon and `biolatency` take turns. If both were attached to one tracepoint, the program that
//! ran first would take the cache misses for both. The kernel collects the statistics only while this
//! benchmark holds the descriptor from `enable_stats`.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read, Write},
    process::Stdio,
    thread,
};

use awc_tests::{Daemon, Fs, MIB, Process, Sandbox, Volume, eventually, run, tool};
use aya::sys::{Stats, enable_stats};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};

use crate::{percentile, row};

const ROUNDS: usize = 5;

/// fio's arguments for direct 4 KiB I/O. At a depth of one, each request also sleeps in I/O wait.
const WORKLOADS: [(&str, [&str; 3]); 3] = [
    (
        "writes, 32 deep",
        ["--rw=randwrite", "--ioengine=libaio", "--iodepth=32"],
    ),
    (
        "reads, 32 deep",
        ["--rw=randread", "--ioengine=libaio", "--iodepth=32"],
    ),
    (
        "reads, one at a time",
        ["--rw=randread", "--ioengine=psync", "--iodepth=1"],
    ),
];

pub(crate) fn measure(sandbox: &Sandbox) {
    let _statistics = enable_stats(Stats::RunTime).unwrap();
    let volume = Volume::new(sandbox, Fs::Ext4, 512 * MIB);
    let file = volume.path().join("file");
    run(&mut sandbox.workload("buffered", &file, 128 * MIB));
    volume.sync();
    let cgroup = sandbox.cgroup("fio.service");
    let start_daemon = || {
        let daemon = Daemon::start(
            sandbox,
            &format!("pressure.volumes = [{:?}]", volume.path()),
        );
        // A probe that failed to attach would make the daemon look cheaper than it is.
        let status = daemon.awc(&["status"]);
        let probes = status["probes"].as_array().unwrap();
        assert!(
            probes.iter().all(|probe| probe["attached"] == true),
            "{probes:?}"
        );
        daemon
    };

    for (name, arguments) in WORKLOADS {
        // Runs fio, and returns the nanoseconds per request of each eBPF program of `pid`.
        let costs = |pid| {
            let requests = || {
                let stat = volume.device().stat();
                stat.reads + stat.writes
            };
            let (before, requests_before) = (programs(pid), requests());
            cgroup.run(
                tool("fio")
                    .args([
                        "--name=bench",
                        "--direct=1",
                        "--bs=4k",
                        "--time_based",
                        "--runtime=2",
                    ])
                    .args(arguments)
                    .arg(format!("--filename={}", file.display())),
            );
            let requests = (requests() - requests_before) as f64;
            let spent = programs(pid).into_iter().map(|(name, (ns, _))| {
                let ns = (ns - before[&name].0) as f64;
                (name, ns / requests)
            });
            spent.collect::<BTreeMap<_, _>>()
        };
        let (mut ours, mut theirs, mut ratios, mut parts) =
            (vec![], vec![], vec![], BTreeMap::new());
        for round in 0..ROUNDS {
            parts = costs(start_daemon().id());
            ours.push(parts.values().sum::<f64>());
            let peer = Process::spawn(tool("biolatency").stdout(Stdio::null()));
            eventually("biolatency attaches", || {
                fdinfo_sum(peer.id(), "link_id", "prog_id") > 0
            });
            theirs.push(costs(peer.id()).values().sum::<f64>());
            ratios.push(ours[round] / theirs[round]);
        }
        let [ours, theirs, ratio] = [&ours, &theirs, &ratios].map(|all| percentile(all, 50));
        let (least, most) = (percentile(&ratios, 0), percentile(&ratios, 100));
        let figures = format!(
            "ours {ours:.0} ns  biolatency {theirs:.0} ns  ratio {ratio:.2} ({least:.2} to {most:.2})"
        );
        row(
            &format!("kernel time per I/O: {name}"),
            &figures,
            "at most 0.6x",
            ratio <= 0.6,
        );
        let parts = parts.iter().filter(|&(_, &ns)| ns >= 0.5);
        let parts: Vec<_> = parts.map(|(name, ns)| format!("{name} {ns:.0}")).collect();
        println!("    last round: {}", parts.join(", "));
    }

    let daemon = start_daemon();
    let switch = |_| {
        let before = programs(daemon.id())["awc_switch"];
        switch_contexts();
        let after = programs(daemon.id())["awc_switch"];
        (after.0 - before.0) as f64 / (after.1 - before.1) as f64
    };
    let ns = percentile(&(0..ROUNDS).map(switch).collect::<Vec<_>>(), 50);
    row(
        "context switch without I/O wait",
        &format!("{ns:.0} ns"),
        "under 60 ns",
        ns < 60.0,
    );
}

/// Causes context switches: two threads on one CPU pass a byte back and forth.
fn switch_contexts() {
    let (there, back) = (io::pipe().unwrap(), io::pipe().unwrap());
    thread::scope(|scope| {
        for (mut from, mut to, starts) in [(there.0, back.1, true), (back.0, there.1, false)] {
            scope.spawn(move || {
                let mut first_cpu = CpuSet::new();
                first_cpu.set(0).unwrap();
                sched_setaffinity(Pid::from_raw(0), &first_cpu).unwrap();
                for turn in 0..400_000 {
                    match (turn % 2 == 0) == starts {
                        true => to.write_all(b"x").unwrap(),
                        false => from.read_exact(&mut [0]).unwrap(),
                    }
                }
            });
        }
    });
}

/// The run time in nanoseconds and the run count of each eBPF program of `pid`, by name.
fn programs(pid: u32) -> BTreeMap<String, (u64, u64)> {
    let ids: Vec<_> = fdinfo(pid)
        .filter_map(|info| field(&info, "prog_id"))
        .collect();
    let loaded = aya::programs::loaded_programs().flatten();
    let own = loaded.filter(|program| ids.contains(&program.id().into()));
    own.map(|program| {
        let ns = program.run_time().as_nanos().try_into().unwrap();
        (
            program.name_as_str().unwrap().into(),
            (ns, program.run_count()),
        )
    })
    .collect()
}

/// Sums the fdinfo field `key` over the eBPF objects that `pid` has open. The field `id` identifies an
/// object, so that an object with several descriptors counts once.
pub(crate) fn fdinfo_sum(pid: u32, id: &str, key: &str) -> u64 {
    let objects = fdinfo(pid).filter_map(|info| Some((field(&info, id)?, field(&info, key)?)));
    objects.collect::<BTreeMap<_, _>>().values().sum()
}

fn fdinfo(pid: u32) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo"))
        .unwrap()
        .flatten();
    entries.filter_map(|entry| fs::read_to_string(entry.path()).ok())
}

fn field(info: &str, key: &str) -> Option<u64> {
    let value = info
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    value.trim().parse().ok()
}
