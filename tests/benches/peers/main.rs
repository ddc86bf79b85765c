//! Compares AWC with Nydus, overlayfs and a plain GET, mostly on Debian's Linux source in a real S3
//! server. It needs about 10 GiB of memory. A whole run redraws `docs/performance.svg`. To run only
//! some of `rows::PARTS`, give their names as arguments.
#![allow(clippy::unwrap_used, reason = "a benchmark that cannot run panics")]

mod chart;
mod delay;
mod downloads;
mod first_read_bounds;
mod forked;
mod grep_bound;
mod greps;
mod import_bound;
mod margin;
mod memory_fuse;
mod nydus;
#[path = "../common/overlay.rs"]
mod overlay;
mod packed_tree;
#[path = "../common/ratio.rs"]
mod ratio;
#[path = "../common/report.rs"]
mod report;
mod rows;
mod sequential_bound;
mod spent;
#[path = "../common/walks.rs"]
mod walks;

use std::{
    cell::Cell,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use awc_tests::{Daemon, Fs, MIB, S3, Sandbox, Volume};
use chart::Chart;

struct Bench {
    tree: PathBuf,
    networks: [Network; 2],
    names: Cell<u32>,
    s3: S3,
    volume: Volume,
    sandbox: Sandbox,
}

struct Network {
    endpoint: SocketAddr,
    is_delayed: bool,
}

/// A daemon that started with an empty cache.
struct Host<'a>(Daemon, &'a Bench);

fn main() {
    let only = Vec::from_iter(std::env::args().skip(1).filter(|arg| !arg.starts_with('-')));
    let mut chart = Chart::default();
    for (name, measure) in rows::PARTS {
        if only.is_empty() || only.iter().any(|only| only == name) {
            let Some(bench) = Bench::new() else {
                return;
            };
            measure(&bench, &mut chart);
        }
    }
    if only.is_empty() {
        fs::write("../docs/performance.svg", chart.svg().unwrap()).unwrap();
    }
}

impl Bench {
    /// Each part gets its own server and volume, because memory could not hold what all parts write.
    fn new() -> Option<Self> {
        let sandbox = Sandbox::new()?;
        let volume = Volume::new(&sandbox, Fs::Ext4, 8192 * MIB);
        let s3 = S3::start(&sandbox).expect("this benchmark needs the S3 server");
        let delayed = delay::start(s3.address(), Duration::from_millis(30));
        let network = |(endpoint, is_delayed)| Network {
            endpoint,
            is_delayed,
        };
        let bench = Self {
            tree: walks::unpack_linux(&volume),
            networks: [(s3.address(), false), (delayed, true)].map(network),
            names: Cell::default(),
            s3,
            volume,
            sandbox,
        };
        let near = &bench.networks[0];
        bench.host(near, "").import(&bench.tree, "linux");
        nydus::import(&bench, near);
        Some(bench)
    }

    fn new_name(&self) -> String {
        format!("n{}", self.names.replace(self.names.get() + 1))
    }

    fn new_dir(&self) -> PathBuf {
        let dir = self.volume.path().join(self.new_name());
        fs::create_dir(&dir).unwrap();
        dir
    }

    fn host(&self, network: &Network, toml: &str) -> Host<'_> {
        let builder = S3::daemon_at(network.endpoint).state_dir(self.new_dir());
        let builder = builder.watch(&[]).ignore_stall().config(toml);
        Host(builder.start(&self.sandbox), self)
    }
}

impl Network {
    fn row(&self, what: &str) -> String {
        format!("{what}{}", if self.is_delayed { ", 30 ms" } else { "" })
    }
}

impl Host<'_> {
    fn import(&self, tree: &Path, name: &str) {
        (self.0).awc(&["import", tree.to_str().unwrap(), "--name", name]);
    }

    /// Mounts a new workspace on `snapshot`, and returns the workspace's name and path.
    fn mount(&self, snapshot: &str) -> (String, PathBuf) {
        let name = self.1.new_name();
        let mounted = self.0.awc(&["mount", snapshot, "--name", &name]);
        (name, mounted["path"].as_str().unwrap().into())
    }
}

impl Drop for Host<'_> {
    fn drop(&mut self) {
        let listed = self.0.awc(&["ls", "--workspaces"]);
        for workspace in listed["workspaces"].as_array().unwrap() {
            self.0
                .awc(&["rm", workspace["name"].as_str().unwrap(), "--discard"]);
        }
        self.0.shut_down();
        fs::remove_dir_all(self.0.state_dir()).ok();
    }
}
