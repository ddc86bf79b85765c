//! The measurements. In a cold measurement, both sides start each round with empty caches.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use awc_tests::{MIB, S3, eventually, run, tool};

use crate::{
    Bench, Host, Network,
    chart::Chart,
    downloads,
    forked::Forked,
    greps, import_bound,
    margin::print_margin,
    nydus,
    packed_tree::PackedTree,
    ratio::ratio_row,
    report::row,
    sequential_bound::{self, BOUNDS},
    spent::Spent,
    walks::{GREP, STAT, seconds, walk},
};

type Part = (&'static str, fn(&Bench, &mut Chart));

pub(crate) const PARTS: [Part; 11] = [
    ("first", first_read),
    ("chain", crate::first_read_bounds::measure),
    ("import", import),
    ("stat", first_stat_walk),
    ("grep", greps::cold),
    ("repeated", greps::repeated),
    ("warm", greps::warm),
    ("sequential", sequential),
    ("downloads", downloads::export_and_verify),
    ("build", repeated_build),
    ("memory", memory),
];

pub(crate) const ROUNDS: usize = 3;
/// An import and a cold grep are close to their targets, so they need more rounds to tell.
pub(crate) const TREE_ROUNDS: usize = 9;
const IMPORT_TARGET: f64 = 0.5;
/// A first read on loopback is short, so one slow wake-up changes it a lot.
const FIRST_READ_ROUNDS: usize = 151;
const DELAYED_FIRST_READ_ROUNDS: usize = 31;
/// A daemon with a new state directory is still creating its databases when it first answers.
const START_LASTS: Duration = Duration::from_millis(300);
const SEQUENTIAL_ROUNDS: usize = 7;
const SEQUENTIAL_TARGET: f64 = 1.4;
/// Turns learned prefetch off, because later rounds would gain from the first round's profile.
pub(crate) const UNLEARNED: &str = "cache.learned_prefetch = false";

pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let outcome = work();
    (start.elapsed().as_secs_f64(), outcome)
}

pub(crate) fn with_nydus_cache<T>(bench: &Bench, work: impl FnOnce(&Path) -> T) -> T {
    let cache = bench.new_dir();
    let outcome = work(&cache);
    fs::remove_dir_all(cache).unwrap();
    outcome
}

fn import(bench: &Bench, chart: &mut Chart) {
    let (network, mut bytes) = (&bench.networks[0], (0, 0));
    let (packed, mut spent, mut bound) = (PackedTree::new(bench), Spent::default(), Vec::new());
    let pairs = [(); TREE_ROUNDS].map(|()| {
        let host = bench.host(network, "");
        // Reads the tree first, because the machine may have dropped it from the page cache.
        run(&mut walk(GREP, &bench.tree));
        // A new tenant has no earlier import to reuse, and so stores the whole tree.
        let (tenant, tree) = (bench.new_name(), bench.tree.to_str().unwrap());
        let import = ["--tenant", &tenant, "import", tree, "--name", "linux"];
        let ours = spent.on(&host.0, || timed(|| host.0.awc(&import)));
        let theirs = timed(|| nydus::import(bench, network));
        bytes = (ours.1["stored_bytes"].as_u64().unwrap(), theirs.1);
        bound.push((import_bound::import(bench, &packed), theirs.0));
        (ours.0, theirs.0)
    });
    chart.add("import", &pairs, "Nydus", IMPORT_TARGET);
    spent.print();
    ratio_row("bound: import", &bound, "Nydus", IMPORT_TARGET);
    let figures = format!("{} MiB, Nydus {} MiB", bytes.0 / MIB, bytes.1 / MIB);
    row(
        "bytes in the bucket",
        &figures,
        "no more",
        bytes.0 <= bytes.1,
    );
}

pub(crate) fn first_read_target(network: &Network) -> f64 {
    if network.is_delayed { 0.5 } else { 0.25 }
}

fn first_read(bench: &Bench, chart: &mut Chart) {
    let due = fs::read(bench.tree.join("kernel/fork.c")).unwrap();
    let read = |root: &Path| assert!(fs::read(root.join("kernel/fork.c")).unwrap() == due);
    for network in &bench.networks {
        let ours = |pause| {
            let host = bench.host(network, UNLEARNED);
            let mount = ["mount", "linux", "--name", &bench.new_name()];
            let mount = Forked::new(&host.0.client(&mount));
            thread::sleep(pause);
            timed(|| read(Path::new(mount.run().trim_end()))).0
        };
        let rounds = match network.is_delayed {
            true => DELAYED_FIRST_READ_ROUNDS,
            false => FIRST_READ_ROUNDS,
        };
        let rounds = Vec::from_iter((0..rounds).map(|_| {
            let ours = [START_LASTS, Duration::ZERO].map(ours);
            with_nydus_cache(bench, |cache| {
                let peer = nydus::PreparedMount::new(bench, network, cache);
                thread::sleep(START_LASTS);
                let (mount, peer) = timed(|| peer.mount());
                (ours, mount + timed(|| read(peer.path())).0)
            })
        }));
        let pairs =
            |at: usize| Vec::from_iter(rounds.iter().map(|(ours, theirs)| (ours[at], *theirs)));
        let most = first_read_target(network);
        chart.add(
            &network.row("empty cache to first read"),
            &pairs(0),
            "Nydus",
            most,
        );
        print_margin(&pairs(0));
        chart.add(
            &network.row("the same, as awcd first starts"),
            &pairs(1),
            "Nydus",
            most,
        );
    }
}

fn first_stat_walk(bench: &Bench, chart: &mut Chart) {
    for network in &bench.networks {
        let mut spent = Spent::default();
        let pairs = [(); ROUNDS].map(|()| {
            let host = bench.host(network, UNLEARNED);
            let (_, path) = host.mount("linux");
            let ours = spent.on(&host.0, || seconds(&mut walk(STAT, &path)));
            drop(host);
            with_nydus_cache(bench, |cache| {
                let peer = nydus::Mount::new(bench, network, cache);
                (ours, seconds(&mut walk(STAT, peer.path())))
            })
        });
        chart.add(&network.row("first stat walk"), &pairs, "Nydus", 0.45);
        spent.print();
    }
}

/// Makes a directory whose file `noise` has 1 GiB of random bytes, and stores it under that key too.
fn upload_noise(bench: &Bench) -> PathBuf {
    let dir = bench.new_dir();
    let mut random = File::open("/dev/urandom").unwrap().take(1024 * MIB);
    io::copy(&mut random, &mut File::create(dir.join("noise")).unwrap()).unwrap();
    run(S3::curl(bench.networks[0].endpoint, "noise")
        .arg("-T")
        .arg(dir.join("noise")));
    dir
}

/// Times a cold read of 1 GiB. The data is random, so compression saves AWC no transfer.
fn sequential(bench: &Bench, chart: &mut Chart) {
    let dir = upload_noise(bench);
    bench.host(&bench.networks[0], "").import(&dir, "noise");
    fs::remove_dir_all(dir).unwrap();
    for network in &bench.networks {
        let mut get = S3::curl(network.endpoint, "noise");
        get.args(["-o", "/dev/null"]);
        let (mut spent, mut bounds) = (Spent::default(), BOUNDS.map(|_| Vec::new()));
        let pairs = [(); SEQUENTIAL_ROUNDS].map(|()| {
            let host = bench.host(network, UNLEARNED);
            let mut dd = tool("dd");
            dd.args(["if=noise", "of=/dev/null", "bs=1M"]);
            dd.current_dir(host.mount("noise").1);
            let ours = spent.on(&host.0, || seconds(&mut dd));
            drop(host);
            let plain = seconds(&mut get);
            for ((_, steps), pairs) in BOUNDS.iter().zip(&mut bounds) {
                pairs.push((sequential_bound::cold_read(bench, &mut get, *steps), plain));
            }
            (ours, plain)
        });
        let (what, peer) = (network.row("cold read of 1 GiB"), "a plain GET");
        chart.add(&what, &pairs, peer, SEQUENTIAL_TARGET);
        spent.print();
        for ((what, _), pairs) in BOUNDS.iter().zip(bounds) {
            ratio_row(&network.row(what), &pairs, peer, SEQUENTIAL_TARGET);
        }
    }
}

/// Times a build that has a prefetch profile and an empty cache, against one with a warm cache. Each
/// build runs in a new workspace, and its time includes the mount.
fn repeated_build(bench: &Bench, chart: &mut Chart) {
    let network: &Network = &bench.networks[1];
    let build = |host: &Host<'_>| {
        let script = "make -sj2 tinyconfig && make -sj2 kernel/fork.o lib/sort.o mm/util.o";
        let (seconds, name) = timed(|| {
            let (name, _) = host.mount("linux");
            run(&mut host.0.client(&["run", &name, "--", "sh", "-c", script]));
            name
        });
        (seconds, name)
    };
    let teacher = bench.host(network, "");
    let (unlearned, name) = build(&teacher);
    teacher.0.awc(&["rm", &name, "--discard"]);
    eventually("the profile is kept", || bench.s3.has("profiles"));
    drop(teacher);
    let pairs = [(); ROUNDS].map(|()| {
        let host = bench.host(network, "");
        (build(&host).0, build(&host).0)
    });
    chart.add(
        "repeated build from an empty cache, 30 ms",
        &pairs,
        "warm",
        1.3,
    );
    println!("    with no profile: {unlearned:.3} s");
}

/// Measures the daemon's memory with 256 workspaces, after a stat walk of one directory in each of them
/// and a grep of the whole tree in one.
fn memory(bench: &Bench, _: &mut Chart) {
    let limits = "quota = { max_mounts_per_tenant = 256, max_mount_rate_per_second = 0 }";
    let host = bench.host(&bench.networks[0], limits);
    let paths = [(); 256].map(|()| host.mount("linux").1);
    for path in &paths {
        run(&mut walk(STAT, &path.join("kernel")));
    }
    run(&mut walk(GREP, &paths[0]));
    let mib = host.0.resident_bytes() / MIB;
    let what = "resident memory, 256 workspaces";
    row(what, &format!("{mib} MiB"), "under 150 MiB", mib < 150);
}
